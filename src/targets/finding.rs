//! What a reply can show about a target.

use std::time::Duration;

#[derive(Debug, Eq, PartialEq)]
pub enum Finding {
    /// The concrete index that a document went to.
    WroteTo(String),
    /// Repeats that did not meet an earlier attempt, which a rollover would explain.
    RepeatCreated {
        index: String,
        minted: Duration,
        count: u64,
    },
    RefusedId,
    /// A pipeline stored the document under another id than the proxy's.
    ReplacedId,
}

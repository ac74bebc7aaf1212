//! What the engine needs to know about one target.

use std::sync::Arc;

use super::steering::ShardMap;
use super::write_indices::WriteIndices;
use crate::bulk::Op;

/// Which id-less actions may be given an id.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Takes {
    #[default]
    NoIds,
    /// An append-only index.
    IdsOnCreate,
    Ids,
}

#[derive(Clone, Debug, Default)]
pub struct IdPolicy {
    pub takes: Takes,
    /// Present if the target is steered.
    pub shards: Option<Arc<ShardMap>>,
    /// Ids are hashes of the sources.
    pub is_from_content: bool,
    pub write_indices: WriteIndices,
    /// Nothing is known of the target yet, since the cluster has not answered.
    pub is_unanswered: bool,
}

/// A routing value that the cluster adds to a write. Only the `Location` header shows it.
#[derive(Clone, Debug, Default)]
pub enum AddedRouting {
    #[default]
    None,
    ByAlias(Arc<str>),
    /// It can differ from one document to the next.
    ByPipeline,
}

impl IdPolicy {
    /// For a write that is spooled. Its ids are kept for a re-send like any others, but are sent only
    /// if the look-up allows them by then.
    pub fn assume_ids_if_unanswered(&mut self) {
        if self.is_unanswered {
            self.takes = Takes::Ids;
        }
    }

    pub fn allows_id(&self, op: Op) -> bool {
        match self.takes {
            Takes::NoIds => false,
            Takes::IdsOnCreate => op == Op::Create,
            Takes::Ids => true,
        }
    }
}

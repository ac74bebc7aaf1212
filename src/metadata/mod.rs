//! What the proxy asks the cluster about itself: look-ups of targets, their cache, and polling.

mod cache;
mod lookup;
pub mod monitor;
mod status;

pub use self::cache::{MetadataCache, Write};
pub use self::lookup::{Lookup, Miss, SharedTemplates, TargetMetadata};
pub use self::monitor::{HANDLED, Listed, Listing, NodeLoad, QUEUES, TASKS, TaskKind, WRITES};
pub use self::status::TargetStatus;

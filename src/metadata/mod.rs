//! What the proxy asks the cluster about itself: look-ups of targets, their cache, and polling.

mod api;
mod cache;
mod lookup;
pub mod monitor;
pub mod routing;
mod status;

pub use self::api::{Api, Miss};
pub use self::cache::{MetadataCache, Write};
pub use self::lookup::{Lookup, SharedTemplates, TargetMetadata};
pub use self::monitor::{HANDLED, Listed, Listing, NodeLoad, QUEUES, TASKS, TaskKind, WRITES};
pub use self::status::TargetStatus;

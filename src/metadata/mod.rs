//! What the proxy asks the cluster about itself: look-ups of targets, their cache, and polling.

mod api;
mod cache;
pub mod copies;
mod lookup;
pub mod monitor;
mod pace;
mod refusals;
pub mod routing;
mod status;
mod version;

pub use self::api::{Api, Miss};
pub use self::cache::{MetadataCache, Write};
pub use self::lookup::{Lookup, Sources, TargetMetadata, expand, layout};
pub use self::monitor::{HANDLED, Listed, Listing, NodeLoad, QUEUES, TASKS, TaskKind, WRITES};
pub use self::refusals::{LEAST_REFUSAL_MEMORY, Refusals};
pub use self::status::TargetStatus;
pub use self::version::VERSION;

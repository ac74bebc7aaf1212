//! The tokio side of the engine: takes writes to it, and its batches to the cluster.

mod attempt;
mod batch_log;
mod deliver;
mod driver;
mod receipt;
mod red_indices;
mod rollovers;
mod write;

pub use self::driver::Ingest;
pub use self::receipt::{Answer, Receipt};
pub use crate::engine::SETTLE_TIME;

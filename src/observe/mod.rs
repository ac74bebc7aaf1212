//! Metrics and summarised logs. Nothing here is ever given a credential or a document.

mod batch_log;
mod exposition;
mod summarised;

pub use batch_log::BatchLog;
pub use exposition::{Exposition, MemoryUsage};
pub use summarised::Summarised;

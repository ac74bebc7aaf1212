//! Metrics and summarised logs. Nothing here is ever given a credential or a document.

mod batch_log;
mod exposition;
mod status;
mod summarised;

pub use batch_log::BatchLog;
pub use exposition::{Exposition, MemoryUsage};
pub use status::{Status, TargetStatus};
pub use summarised::Summarised;

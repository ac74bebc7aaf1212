//! Metrics and summarised logs. Nothing here is ever given a credential or a document.

mod batch_log;
mod exposition;
mod splits;
mod status;
mod summarised;

pub use batch_log::BatchLog;
pub use exposition::{Exposition, MemoryUsage};
pub use splits::Splits;
pub use status::{Status, TargetStatus};
pub use summarised::Summarised;

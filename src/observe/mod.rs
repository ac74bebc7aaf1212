//! Metrics, status and summarised logs. Nothing here is ever given a credential or a document.

mod batch_log;
mod diagnosis;
mod exposition;
mod history;
mod series;
mod splits;
mod status;
mod summarised;

pub use batch_log::BatchLog;
pub use diagnosis::{Signs, State};
pub use exposition::Exposition;
pub use history::History;
pub use splits::Splits;
pub use status::{
    ClusterStatus, MemoryUsage, Polling, Status, TargetStatus, TaskStatus, TasksStatus,
};
pub use summarised::Summarised;

/// The path, the type and the text of each of the dashboard's files.
pub const DASHBOARD: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/dashboard.css", "text/css; charset=utf-8", include_str!("dashboard/dashboard.css")),
    ("/dashboard.js", "text/javascript; charset=utf-8", include_str!("dashboard/dashboard.js")),
];

//! Metrics, status and summarised logs. Nothing here is ever given a credential or a document.

mod batch_log;
mod diagnosis;
mod exposition;
mod header_churn;
mod history;
mod rate_limited_log;
mod series;
mod status;

pub use batch_log::BatchLog;
pub use diagnosis::{Signs, State};
pub use exposition::Exposition;
pub use header_churn::HeaderChurn;
pub use history::History;
pub use rate_limited_log::RateLimitedLog;
pub use status::{
    ClusterStatus, MemoryUsage, Polling, Status, TargetStatus, TaskStatus, TasksStatus,
};

/// The path, the type and the text of each of the dashboard's files.
pub const DASHBOARD: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/dashboard.css", "text/css; charset=utf-8", include_str!("dashboard/dashboard.css")),
    ("/dashboard.js", "text/javascript; charset=utf-8", include_str!("dashboard/dashboard.js")),
];

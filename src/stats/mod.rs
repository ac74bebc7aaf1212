//! What is counted about clients and their writes. Other modules record here, and `observe` reads.

mod account;
mod counts;
mod fold;
mod header_churn;
mod metric;
mod rate_limited_log;
mod request;
mod snapshot;
mod table;

pub use self::account::Account;
pub use self::counts::{Count, Counts};
pub use self::header_churn::HeaderChurn;
pub use self::metric::counter;
pub use self::rate_limited_log::RateLimitedLog;
pub use self::request::RequestStats;
pub use self::snapshot::{AdjustReason, Snapshot, TroubleCause, Unanswered};
pub use self::table::{AccountStatus, StatsTable};

//! Metrics, status and summarised logs. Nothing here is ever given a credential or a document.

mod admin;
mod diagnosis;
mod exposition;
mod history;
mod poll;
mod series;
mod status;
mod watch;

pub use self::admin::Admin;
pub use self::exposition::Exposition;
pub use self::watch::Watch;

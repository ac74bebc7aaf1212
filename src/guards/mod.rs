//! Middleware that counts forwarded searches and by-query calls, and limits them where a rule says so.

pub mod by_query;
mod incoming;
mod query;
pub mod search;

pub use self::by_query::{Tasks, TasksStatus};
pub use self::incoming::Origin;

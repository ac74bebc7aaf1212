//! How much may be in flight.

mod limiter;

pub use self::limiter::{Limiter, Permit, Signal};

//! Test equipment for bulkweir: a simulated node, a load generator and a fault injector.
//!
//! Nothing here shares code with the proxy, so a mistake in one shows up against the other.

mod error;
pub mod message;
pub mod node;
mod server;

pub use error::Error;

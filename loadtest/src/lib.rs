//! Test equipment for bulkweir: a simulated node, a load generator and a fault injector.
//!
//! Nothing here shares code with the proxy, so a mistake in one shows up against the other.

pub mod chaos;
pub mod client;
pub mod cluster;
pub mod compare;
mod error;
pub mod html;
pub mod inject;
pub mod load;
pub mod message;
pub mod node;
pub mod process;
pub mod scenario;
pub mod server;
pub mod shipper;

pub use error::Error;

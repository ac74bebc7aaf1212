//! What an index allows, id minting and shard choice. Pure: it is handed its facts.
#![deny(clippy::disallowed_methods)]

mod id;
mod protection;
mod steering;

pub use id::{IdBlock, Minter};
pub use protection::{Protection, Takes};
pub use steering::{Aim, ShardMap, Steering};

//! What an index allows, id minting and shard choice. Pure: it is handed its facts.
#![deny(clippy::disallowed_methods)]

mod change;
mod definition;
mod exposure;
mod id;
mod library;
mod pipeline;
mod protection;
mod recent;
mod steering;

pub use change::Change;
pub use definition::{Definition, Index, SETTINGS};
pub use exposure::Exposure;
pub use id::{IdBlock, Minter, minted_at};
pub use library::Library;
pub use pipeline::Pipeline;
pub use protection::{AddedRouting, Protection, Takes};
pub use recent::{RecentWrites, Scope};
pub use steering::{Aim, ShardMap, Steering};

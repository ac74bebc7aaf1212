//! What an index allows, id minting and shard choice. Pure: it is handed its facts.
#![deny(clippy::disallowed_methods)]

mod change;
mod definition;
mod id;
mod id_policy;
mod pipeline;
mod reason;
mod recent;
mod steering;
mod templates;

pub use change::Change;
pub use definition::{Definition, Index, SETTINGS};
pub use id::{IdBlock, Minter, minted_at};
pub use id_policy::{AddedRouting, IdPolicy, Takes};
pub use pipeline::Pipeline;
pub use reason::UnprotectedReason;
pub use recent::{RecentWrites, Scope};
pub use steering::{ShardMap, ShardSelection, Steering};
pub use templates::TemplateCache;

//! What an index allows, id minting and shard choice. Pure: the caller fetches the metadata.
#![deny(clippy::disallowed_methods)]

mod bounded;
mod change;
mod dead_shards;
mod definition;
mod finding;
mod id;
mod id_policy;
mod index;
mod pipeline;
mod reason;
mod recent;
mod steering;
mod templates;
mod write_indices;

pub use self::bounded::{HeapSize, Items, Members};
pub use self::change::{Change, Deletion};
pub use self::dead_shards::{DeadShards, DeadSince, RedIndex};
pub use self::definition::{Definition, SETTINGS};
pub use self::finding::Finding;
pub use self::id::{IdBlock, Minter, content_id, minted_at};
pub use self::id_policy::{AddedRouting, IdPolicy, Takes};
pub use self::index::{Described, Index, StateIndices, is_backing_index};
pub use self::pipeline::{MAX_PIPELINES, Pipeline};
pub use self::reason::UnprotectedReason;
pub use self::recent::{RecentWrites, Scope};
pub use self::steering::{ShardMap, ShardSelection, Steering};
pub use self::templates::{Template, TemplateCache};
pub use self::write_indices::WriteIndices;

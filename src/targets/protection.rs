//! What the engine needs to know about one target.

use std::sync::Arc;

use super::steering::ShardMap;
use crate::bulk::Op;

/// Which id-less actions may be given an id.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Takes {
    #[default]
    NoIds,
    /// An append-only index.
    IdsOnCreate,
    Ids,
}

#[derive(Clone, Debug, Default)]
pub struct Protection {
    pub takes: Takes,
    /// Present if the target is steered.
    pub shards: Option<Arc<ShardMap>>,
}

impl Protection {
    pub fn allows_id(&self, op: Op) -> bool {
        match self.takes {
            Takes::NoIds => false,
            Takes::IdsOnCreate => op == Op::Create,
            Takes::Ids => true,
        }
    }
}

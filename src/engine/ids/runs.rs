//! Steering for spooled writes. They get their ids long before their batch is known, so consecutive
//! ones go to the same shard, in a *run*. A batch is made of consecutive ones too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::targets::{ShardMap, ShardSelection};

/// A steered batch takes one more shard for each of these, so that no shard gets a huge part.
pub const BYTES_PER_SHARD: usize = 1024 * 1024;
/// A run ends after so long at the latest, so that a shard which has died is soon avoided.
const MAX_AGE: Duration = Duration::from_secs(1);

struct Run {
    selection: Arc<ShardSelection>,
    bytes: usize,
    began: Instant,
}

#[derive(Default)]
pub struct Runs(BTreeMap<ShardMap, Run>);

impl Runs {
    /// The shards for `bytes` more. `select` begins a new run.
    pub fn extend(
        &mut self,
        now: Instant,
        map: &ShardMap,
        bytes: usize,
        select: impl FnOnce() -> Arc<ShardSelection>,
    ) -> Arc<ShardSelection> {
        let is_open = |run: &Run| run.bytes + bytes <= BYTES_PER_SHARD && now < run.began + MAX_AGE;
        if let Some(run) = self.0.get_mut(map).filter(|run| is_open(run)) {
            run.bytes += bytes;
            return run.selection.clone();
        }
        self.0.retain(|_, run| now < run.began + MAX_AGE);
        let selection = select();
        self.0.insert(map.clone(), Run { selection: selection.clone(), bytes, began: now });
        selection
    }
}

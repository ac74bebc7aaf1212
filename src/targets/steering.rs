//! Picks the shards for a batch, and adjusts ids so that they hash there.

use foldhash::HashMap;

use super::id::ALPHABET;
use crate::bulk::{ID_LEN, Id};

/// Past this many indices the byte counts are reset, which only costs a little evenness.
const MAX_INDICES: usize = 4096;

/// How an index maps an id's hash to a shard.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ShardMap {
    index: Box<str>,
    shards: u32,
    routing_shards: u32,
}

impl ShardMap {
    /// `routing_shards` is the cluster state's `routing_num_shards`, or `shards` for indices
    /// that take the hash modulo their shards.
    pub fn new(index: &str, shards: u32, routing_shards: u32) -> Option<Self> {
        let fits = (1..=i32::MAX as u32).contains(&routing_shards);
        (fits && shards <= 1 << 16 && routing_shards.is_multiple_of(shards)).then(|| Self {
            index: index.into(),
            shards,
            routing_shards,
        })
    }

    pub fn shards(&self) -> usize {
        self.shards as usize
    }

    pub fn shard_of(&self, id: &Id) -> u32 {
        self.slot(finish(absorb(0, id))) / (self.routing_shards / self.shards)
    }

    fn slot(&self, hash: u32) -> u32 {
        hash.cast_signed().rem_euclid(self.routing_shards.cast_signed()).cast_unsigned()
    }
}

/// Where one batch's documents for one index go.
#[derive(Debug)]
pub struct ShardSelection {
    map: ShardMap,
    shards: Vec<u32>,
}

impl ShardSelection {
    /// Sets the last two characters of `id` so that it hashes to the shard for `position`.
    ///
    /// They are murmur3's last block, so each try costs one round instead of ten. If none of the
    /// 4,096 fits, which takes hundreds of shards, the id is still a good id.
    pub fn bend(&self, id: &mut Id, position: usize) {
        let width = self.map.routing_shards / self.map.shards;
        let first_slot = self.shards[position % self.shards.len()] * width;
        let (stem, tail) = id.split_at_mut(ID_LEN - 2);
        let state = absorb(0, stem);
        for high in ALPHABET {
            for low in ALPHABET {
                let slot = self.map.slot(finish(absorb(state, &[*high, *low])));
                if slot.wrapping_sub(first_slot) < width {
                    return tail.copy_from_slice(&[*high, *low]);
                }
            }
        }
    }
}

/// Murmur3 x86 32-bit over the UTF-16LE form of ASCII text of even length.
fn absorb(state: u32, text: &[u8]) -> u32 {
    text.as_chunks().0.iter().fold(state, |state, &[first, second]| {
        let block = u32::from_le_bytes([first, 0, second, 0]);
        let mixed = block.wrapping_mul(0xCC9E_2D51).rotate_left(15).wrapping_mul(0x1B87_3593);
        (state ^ mixed).rotate_left(13).wrapping_mul(5).wrapping_add(0xE654_6B64)
    })
}

fn finish(state: u32) -> u32 {
    let mut hash = state ^ (ID_LEN as u32 * 2);
    hash = (hash ^ (hash >> 16)).wrapping_mul(0x85EB_CA6B);
    hash = (hash ^ (hash >> 13)).wrapping_mul(0xC2B2_AE35);
    hash ^ (hash >> 16)
}

/// The bytes given to each shard of each steered index.
#[derive(Default)]
pub struct Steering {
    given: HashMap<Box<str>, Vec<u64>>,
}

impl Steering {
    /// Picks the `spread` least-loaded live shards, by bytes sent. Round robin would load them
    /// unevenly, because batch sizes come in cycles too.
    pub fn select(
        &mut self,
        map: &ShardMap,
        bytes: usize,
        spread: usize,
        is_dead: impl Fn(u32) -> bool,
        rng: &mut fastrand::Rng,
    ) -> ShardSelection {
        if self.given.len() >= MAX_INDICES {
            self.given.clear();
        }
        let given = self.given.entry(map.index.clone()).or_default();
        given.resize(map.shards as usize, 0);
        let (dead, mut shards): (Vec<u32>, Vec<u32>) = (0..map.shards).partition(|it| is_dead(*it));
        // A shard that comes back must not get every batch until it has caught up.
        match shards.iter().map(|shard| given[*shard as usize]).min() {
            Some(least) => dead.iter().for_each(|shard| given[*shard as usize] = least),
            None => shards = dead,
        }
        rng.shuffle(&mut shards);
        shards.sort_by_key(|shard| given[*shard as usize]);
        shards.truncate(spread.max(1));
        for shard in &shards {
            given[*shard as usize] += (bytes / shards.len()) as u64;
        }
        ShardSelection { map: map.clone(), shards }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::targets::Minter;

    fn reference_shard(id: &Id, shards: i32, routing_shards: i32) -> u32 {
        let utf16: Vec<u8> = id.iter().flat_map(|byte| [*byte, 0]).collect();
        let hash = murmur3::murmur3_32(&mut utf16.as_slice(), 0).unwrap().cast_signed();
        (hash.rem_euclid(routing_shards) / (routing_shards / shards)).cast_unsigned()
    }

    #[test]
    fn bent_ids_hash_to_the_chosen_shard() {
        let block = Minter::new(7).reserve(1_800_000_000_000, 500);
        for (shards, routing_shards) in [(1, 1024), (5, 640), (24, 768), (24, 24)] {
            let map = ShardMap::new("logs", shards as u32, routing_shards as u32).unwrap();
            let select = Steering::default().select(
                &map,
                100,
                1,
                |_| false,
                &mut fastrand::Rng::with_seed(1),
            );
            for position in 0..500 {
                let mut id = block.id(position);
                select.bend(&mut id, position);
                assert_eq!(reference_shard(&id, shards, routing_shards), select.shards[0]);
                assert_eq!(map.shard_of(&id), select.shards[0]);
            }
        }
    }

    #[test]
    fn shards_stay_even_when_batch_sizes_cycle() {
        let map = ShardMap::new("logs", 4, 1024).unwrap();
        let (mut steering, mut rng) = (Steering::default(), fastrand::Rng::with_seed(1));
        let mut totals = [0; 4];
        for bytes in [1000, 10].into_iter().cycle().take(400) {
            totals[steering.select(&map, bytes, 1, |_| false, &mut rng).shards[0] as usize] +=
                bytes;
        }
        assert!(totals.iter().max().unwrap() - totals.iter().min().unwrap() <= 1000, "{totals:?}");
    }
}

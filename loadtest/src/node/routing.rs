//! Which shard a document lives on.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Formula {
    /// Hashes into `routing_num_shards` slots, then scales down.
    Scaled,
    /// Hashes straight into the shards, as new indices on recent Elasticsearch 9 do.
    Modulo,
}

impl Formula {
    /// The shard for an id or routing value.
    pub fn shard(self, key: &str, shards: u32, routing_shards: u32) -> u32 {
        if shards == 1 {
            return 0;
        }
        let slots = if self == Self::Scaled { routing_shards } else { shards };
        hash(key).rem_euclid(slots as i32) as u32 / (slots / shards)
    }
}

/// The default `routing_num_shards`: doubled up to 1,024, and at least once.
pub fn routing_shards(shards: u32) -> u32 {
    shards << 10u32.saturating_sub(shards.next_power_of_two().ilog2()).max(1)
}

/// Murmur3 x86 32-bit with seed 0 over UTF-16LE, so a block is two code units.
fn hash(key: &str) -> i32 {
    let scramble = |k: u32| k.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
    let (mut state, mut bytes) = (0u32, 0u32);
    let mut units = key.encode_utf16().map(u32::from);
    while let Some(low) = units.next() {
        if let Some(high) = units.next() {
            state ^= scramble(low | high << 16);
            state = state.rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64);
            bytes += 4;
        } else {
            state ^= scramble(low);
            bytes += 2;
        }
    }
    state ^= bytes;
    state = (state ^ state >> 16).wrapping_mul(0x85eb_ca6b);
    state = (state ^ state >> 13).wrapping_mul(0xc2b2_ae35);
    (state ^ state >> 16) as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_search_shards_on_opensearch_3_5() {
        let keys = ["a", "abc", "hello", "1", "é😀", "AAAAAAAAAAAAAAAAAAAB"];
        let place = |n| keys.map(|key| Formula::Scaled.shard(key, n, routing_shards(n)));
        assert_eq!(routing_shards(5), 640);
        assert_eq!(place(5), [1, 4, 4, 4, 3, 3]);
        assert_eq!(place(24), [0, 6, 20, 17, 3, 4]);
    }
}

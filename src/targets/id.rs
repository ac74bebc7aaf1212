//! Ids for actions that have none.
//!
//! An id is 120 bits: 42 of milliseconds, 42 that name this process, 24 of a counter, and 12 that
//! steering may choose. Time leads, so that new ids sort together in the cluster's term index.

use std::time::Duration;

use crate::bulk::{ID_LEN, Id};

pub(super) const ALPHABET: &[u8; 64] =
    b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
const COUNTER_BITS: u32 = 24;

pub struct Minter {
    instance: u64,
    /// Milliseconds and counter as one number, which only grows, whatever the clock does.
    next: u128,
}

impl Minter {
    /// `instance` must be random, to tell replicas and restarts apart.
    pub fn new(instance: u64) -> Self {
        Self { instance, next: 0 }
    }

    /// Reserves ids for a whole request at once, so that the work per id needs no lock.
    pub fn reserve(&mut self, unix_millis: u64, count: usize) -> IdBlock {
        let first = self.next.max(u128::from(unix_millis) << COUNTER_BITS);
        self.next = first + count as u128;
        let mut stem = [ALPHABET[0]; ID_LEN];
        encode(&mut stem[..7], (first >> COUNTER_BITS) as u64);
        encode(&mut stem[7..14], self.instance);
        IdBlock { stem, first }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct IdBlock {
    /// The first id, without its counter.
    stem: Id,
    first: u128,
}

impl IdBlock {
    pub fn id(&self, position: usize) -> Id {
        let (mut id, serial) = (self.stem, self.first + position as u128);
        if (serial ^ self.first) >> COUNTER_BITS != 0 {
            encode(&mut id[..7], (serial >> COUNTER_BITS) as u64);
        }
        encode(&mut id[14..18], serial as u64);
        id
    }
}

/// The id for `ids = "content"`: the first 120 bits of the source's BLAKE3 hash, in base64url.
/// Stored documents have such ids, so this must never change.
pub fn content_id(source: &[u8]) -> Id {
    let (hash, mut id) = (blake3::hash(source.trim_ascii()), [0; ID_LEN]);
    for (text, [a, b, c]) in id.chunks_mut(4).zip(hash.as_bytes().as_chunks().0) {
        encode(text, u32::from_be_bytes([0, *a, *b, *c]).into());
    }
    id
}

/// When one of our ids was made, since the Unix epoch.
pub fn minted_at(id: &Id) -> Duration {
    let digit = |character| ALPHABET.iter().position(|it| it == character).unwrap_or(0) as u64;
    Duration::from_millis(
        id[..7].iter().fold(0, |millis, character| millis * 64 + digit(character)),
    )
}

/// Writes the low bits of `value`, six to a character.
fn encode(text: &mut [u8], mut value: u64) {
    for character in text.iter_mut().rev() {
        *character = ALPHABET[value as usize % 64];
        value >>= 6;
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;

    use super::*;

    #[test]
    fn decoded_ids_grow_even_if_the_clock_goes_back_or_the_counter_wraps() {
        let mut minter = Minter::new(u64::MAX);
        let wrap = 1 << COUNTER_BITS;
        let first = minter.reserve(1_800_000_000_000, wrap + 1);
        let ids = [
            first.id(0),
            first.id(wrap - 1),
            first.id(wrap),
            minter.reserve(1_700_000_000_000, 1).id(0),
            minter.reserve(1_800_000_000_005, 1).id(0),
        ];
        let decoded = ids.map(|id| URL_SAFE_NO_PAD.decode(id).unwrap());
        assert!(decoded.is_sorted_by(|a, b| a < b));
        assert_eq!(minted_at(&ids[4]), Duration::from_millis(1_800_000_000_005));
    }

    #[test]
    fn a_content_id_is_the_start_of_a_standard_hash() {
        let expected = URL_SAFE_NO_PAD.encode(&blake3::hash(b"{}").as_bytes()[..15]);
        assert_eq!([content_id(b"{}\n"), content_id(b"{}\r\n")], [expected.as_bytes(); 2]);
    }

    #[test]
    fn replicas_differ_within_one_millisecond() {
        assert_ne!(Minter::new(1).reserve(5, 1).id(0), Minter::new(2).reserve(5, 1).id(0));
    }
}

//! A collision-resistant hash, to use as a key instead of the bytes themselves.

/// Half of a BLAKE3 hash: for keys where a collision would lose or leak data.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Digest([u64; 2]);

impl Digest {
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self::half_of(hasher.finalize())
    }

    /// A hash of `bytes` and of all that `self` is a hash of, in one pass over `bytes`.
    pub fn keyed(self, bytes: &[u8]) -> Self {
        let mut key = [0; blake3::KEY_LEN];
        key[..16].copy_from_slice(&self.to_bytes());
        Self::half_of(blake3::keyed_hash(&key, bytes))
    }

    fn half_of(hash: blake3::Hash) -> Self {
        let (words, _) = hash.as_bytes().as_chunks();
        Self([u64::from_le_bytes(words[0]), u64::from_le_bytes(words[1])])
    }

    /// A part of it, for a table in which a collision costs only time.
    pub fn tag(self) -> u64 {
        self.0[0]
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let both = u128::from_be_bytes(bytes);
        Self([(both >> 64) as u64, both as u64])
    }

    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.0[0]) << 64 | u128::from(self.0[1])).to_be_bytes()
    }
}

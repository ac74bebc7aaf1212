//! The checksum of every record in the data directory.

/// CRC-32, as in gzip, of `parts` joined.
pub fn crc32(parts: &[&[u8]]) -> u32 {
    let mut crc = flate2::Crc::new();
    parts.iter().for_each(|part| crc.update(part));
    crc.sum()
}

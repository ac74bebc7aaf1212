//! Compresses replies to clients and batches for the cluster.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use http::HeaderMap;
use http::header::ACCEPT_ENCODING;

/// The smallest body worth compressing. A shorter one already fits one packet.
pub const WORTH_GZIP_BYTES: usize = 512;

/// Whether the request asks for a gzip reply.
pub fn accepts_gzip(headers: &HeaderMap) -> bool {
    let values = headers.get_all(ACCEPT_ENCODING).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|coding| {
        let (name, weight) = coding.split_once(';').unwrap_or((coding, ""));
        let weight = weight.split_once('=').and_then(|(_, weight)| weight.trim().parse().ok());
        name.trim().eq_ignore_ascii_case("gzip") && weight != Some(0.0)
    })
}

pub fn gzip(pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    compress(pieces, Compression::fast())
}

/// Compresses at the best level: slow, but no larger than any client would have made it.
pub fn gzip_tightly(pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    compress(pieces, Compression::best())
}

fn compress(pieces: impl IntoIterator<Item = impl AsRef<[u8]>>, level: Compression) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), level);
    let written = pieces.into_iter().try_for_each(|piece| encoder.write_all(piece.as_ref()));
    written.and_then(|()| encoder.finish()).expect("writing to memory does not fail")
}

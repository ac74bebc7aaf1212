//! Inflates a request's body in steps, so that memory can be reserved before each.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Encoding {
    Plain,
    Gzip,
    Deflate,
    /// An encoding that the proxy does not know, though the cluster may.
    Unknown,
}

impl Encoding {
    pub fn of(headers: &HeaderMap) -> Self {
        let Some(value) = headers.get(CONTENT_ENCODING) else { return Self::Plain };
        match value.as_bytes().to_ascii_lowercase().as_slice() {
            b"identity" | b"" => Self::Plain,
            b"gzip" | b"x-gzip" => Self::Gzip,
            b"deflate" | b"x-deflate" => Self::Deflate,
            _ => Self::Unknown,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the body is not valid {format}, which its Content-Encoding says it is: {cause}")]
pub struct InflateError {
    format: &'static str,
    cause: io::Error,
}

pub enum Inflated {
    Partly,
    Whole,
    /// The stream breaks off after a whole line, as when a client flushes it without closing it.
    /// The cluster may take that.
    Unfinished,
}

pub struct Inflater {
    decoder: Box<dyn Read + Send>,
    format: &'static str,
    /// The inflated size that the stream declares. It is only a hint, since a client can lie.
    pub size_hint: usize,
}

impl Inflater {
    /// `None` if there is nothing that the proxy could inflate.
    pub fn new(encoding: Encoding, compressed: &Bytes) -> Option<Self> {
        let input = compressed.clone().reader();
        let guess = compressed.len() * 4;
        let (decoder, format, size_hint): (Box<dyn Read + Send>, _, _) = match encoding {
            Encoding::Plain | Encoding::Unknown => return None,
            _ if compressed.is_empty() => return None,
            Encoding::Gzip => {
                let trailer = compressed.last_chunk().map(|size| u32::from_le_bytes(*size));
                (Box::new(MultiGzDecoder::new(input)), "gzip", trailer.map_or(guess, |n| n as _))
            }
            // Both forms go by this name, and the servers take both.
            Encoding::Deflate if has_zlib_header(compressed) => {
                (Box::new(ZlibDecoder::new(input)), "deflate", guess)
            }
            Encoding::Deflate => (Box::new(DeflateDecoder::new(input)), "deflate", guess),
        };
        Some(Self { decoder, format, size_hint })
    }

    /// Appends up to `step` bytes to `output`.
    pub fn inflate(&mut self, output: &mut Vec<u8>, step: usize) -> Result<Inflated, InflateError> {
        output.reserve_exact(step);
        match self.decoder.by_ref().take(step as u64).read_to_end(output) {
            Ok(written) => Ok(if written < step { Inflated::Whole } else { Inflated::Partly }),
            Err(cause)
                if cause.kind() == io::ErrorKind::UnexpectedEof && output.ends_with(b"\n") =>
            {
                Ok(Inflated::Unfinished)
            }
            Err(cause) => Err(InflateError { format: self.format, cause }),
        }
    }
}

/// Up to `limit` plain bytes from the start of a body, and whether that start holds no more.
pub fn inflate_start(encoding: Encoding, start: &Bytes, limit: usize) -> (Bytes, bool) {
    let Some(mut inflater) = Inflater::new(encoding, start) else {
        return (start.slice(..start.len().min(limit)), start.len() <= limit);
    };
    let mut plain = Vec::new();
    // This is only the start of the body, so a truncated stream is not an error.
    let is_all = matches!(inflater.inflate(&mut plain, limit), Ok(Inflated::Whole));
    (plain.into(), is_all)
}

pub fn has_zlib_header(bytes: &[u8]) -> bool {
    bytes.first_chunk().is_some_and(|&[method, flags]| {
        method & 0x0F == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31)
    })
}

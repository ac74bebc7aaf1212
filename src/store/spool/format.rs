//! The bytes of the spool's files, version 1. Numbers are little-endian. Pure.
//!
//! A segment is a run of frames, and then zeros. A frame is a header and a record:
//!
//! ```text
//! header  magic and version: 4, first action's number: u64, actions: u32, milliseconds since 1970: u64,
//!         the record's length: u32, its CRC-32: u32, CRC-32 of all that and of the frame's offset: u32
//! record  the envelope as JSON and a newline, then for each action a byte of flags and perhaps an id,
//!         then the actions as their client sent them
//! ```
//!
//! The header has a checksum of its own so that the next frame can be found after damage. It covers
//! the offset so that a frame inside a document is not taken for one.

use std::time::Duration;

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use crate::bulk::{ID_LEN, Id};
use crate::store::checksum::crc32;

pub const MAGIC: &[u8; 4] = b"\xB7WS\x01";
pub const HEADER_BYTES: usize = 36;
const CURSOR_MAGIC: &[u8; 4] = b"\xB7WC\x01";
pub const CURSOR_BYTES: usize = 32;

const HAS_ID: u8 = 1;
const IS_PROMISED: u8 = 2;
const MAY_BE_STORED: u8 = 4;

/// What the actions of a record have in common. It holds no secret.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Envelope {
    pub client: Box<str>,
    /// The user or key id whose credentials they need.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Box<str>>,
    pub target: Box<str>,
    /// The path and the query of a bulk.
    pub url: Box<str>,
    pub headers: Vec<(Box<str>, Box<str>)>,
}

/// What a record says about one action beside its bytes.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Marks {
    /// For an action that came without one.
    pub id: Option<Id>,
    /// The client has been told `id`. Otherwise it is used only if the target turns out to take it.
    pub is_promised: bool,
    /// The action had been sent before it was spooled.
    pub may_be_stored: bool,
}

/// Some actions of one request, all for one target.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Record {
    pub envelope: Envelope,
    pub marks: Vec<Marks>,
    pub body: Vec<u8>,
}

/// A record as bytes, after room for its header.
pub struct Frame {
    bytes: Vec<u8>,
    header: Header,
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// Actions are numbered from the start of their queue.
    pub first: u64,
    pub actions: u32,
    /// When it was spooled, since the Unix epoch.
    pub time: Duration,
    pub length: u32,
    checksum: u32,
}

/// A place between two frames.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Position {
    /// The number of the first action in the segment.
    pub segment: u64,
    pub offset: u64,
    /// The number of the next action.
    pub number: u64,
}

impl Frame {
    pub fn new(time: Duration, envelope: &Envelope, actions: &[(Marks, &[u8])]) -> Self {
        let size: usize = actions.iter().map(|(_, action)| 1 + ID_LEN + action.len()).sum();
        let mut bytes = Vec::with_capacity(HEADER_BYTES + 256 + size);
        bytes.resize(HEADER_BYTES, 0);
        serde_json::to_writer(&mut bytes, envelope).expect("an envelope has only strings");
        bytes.push(b'\n');
        for (Marks { id, is_promised, may_be_stored }, _) in actions {
            let flags = [
                (id.is_some(), HAS_ID),
                (*is_promised, IS_PROMISED),
                (*may_be_stored, MAY_BE_STORED),
            ];
            bytes.push(flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum());
            bytes.extend(id.iter().flatten());
        }
        actions.iter().for_each(|(_, action)| bytes.extend_from_slice(action));
        let record = &bytes[HEADER_BYTES..];
        let (actions, length) = (actions.len() as u32, record.len() as u32);
        let header = Header { first: 0, actions, time, length, checksum: crc32(&[record]) };
        Self { bytes, header }
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Its bytes, for writing at `position`.
    pub fn place(&mut self, position: Position) -> &[u8] {
        self.header.first = position.number;
        let Header { first, actions, time, length, checksum } = self.header;
        let (fields, mut end) = self.bytes.split_at_mut(HEADER_BYTES - 4);
        let mut out = &mut *fields;
        out.put_slice(MAGIC);
        out.put_u64_le(first);
        out.put_u32_le(actions);
        out.put_u64_le(time.as_millis() as u64);
        out.put_u32_le(length);
        out.put_u32_le(checksum);
        end.put_u32_le(crc32(&[fields, &position.offset.to_le_bytes()]));
        &self.bytes
    }
}

impl Header {
    /// `None` unless `bytes` start with a header that was written at `offset`.
    pub fn read(bytes: &[u8], offset: u64) -> Option<Self> {
        let (fields, mut end) = bytes.get(..HEADER_BYTES)?.split_at(HEADER_BYTES - 4);
        let mut rest = fields.strip_prefix(MAGIC)?;
        (end.get_u32_le() == crc32(&[fields, &offset.to_le_bytes()])).then(|| Self {
            first: rest.get_u64_le(),
            actions: rest.get_u32_le(),
            time: Duration::from_millis(rest.get_u64_le()),
            length: rest.get_u32_le(),
            checksum: rest.get_u32_le(),
        })
    }

    /// `None` if `bytes` are not what was written after this header.
    pub fn read_record(&self, bytes: &[u8]) -> Option<Record> {
        (crc32(&[bytes]) == self.checksum).then_some(())?;
        let (envelope, rest) = bytes.split_at(memchr::memchr(b'\n', bytes)?);
        let mut rest = &rest[1..];
        let read_marks = |_| {
            let flags = *rest.split_off_first()?;
            let id = match flags & HAS_ID {
                0 => None,
                _ => Some(rest.split_off(..ID_LEN)?.try_into().ok()?),
            };
            let (is_promised, may_be_stored) =
                (flags & IS_PROMISED != 0, flags & MAY_BE_STORED != 0);
            Some(Marks { id, is_promised, may_be_stored })
        };
        let marks = (0..self.actions).map(read_marks).collect::<Option<_>>()?;
        Some(Record { envelope: serde_json::from_slice(envelope).ok()?, marks, body: rest.into() })
    }
}

impl Position {
    pub fn start_of(segment: u64) -> Self {
        Self { segment, offset: 0, number: segment }
    }

    /// The position after a frame that starts here.
    pub fn after(self, header: &Header) -> Self {
        let offset = self.offset + HEADER_BYTES as u64 + u64::from(header.length);
        Self { offset, number: header.first + u64::from(header.actions), ..self }
    }

    /// As a cursor file has it: magic and version, the three numbers, and their CRC-32.
    pub fn encode(self) -> Vec<u8> {
        let mut bytes = CURSOR_MAGIC.to_vec();
        [self.segment, self.offset, self.number].into_iter().for_each(|it| bytes.put_u64_le(it));
        bytes.put_u32_le(crc32(&[&bytes]));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (fields, mut end) = bytes.get(..CURSOR_BYTES)?.split_at(CURSOR_BYTES - 4);
        let mut rest = fields.strip_prefix(CURSOR_MAGIC)?;
        (end.get_u32_le() == crc32(&[fields])).then(|| Self {
            segment: rest.get_u64_le(),
            offset: rest.get_u64_le(),
            number: rest.get_u64_le(),
        })
    }
}

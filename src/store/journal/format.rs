//! The bytes of a journal: a run of frames, each with its length and a checksum. Pure.
//!
//! A frame is `length: u32, !length: u32, crc32(body): u32, body`, little-endian. The body's first
//! byte tells its kind.

use std::io::{self, BufRead, Read};
use std::time::Duration;

use bytes::{Buf, BufMut};

use crate::bulk::{Digest, ID_LEN};
use crate::request::{Note, NotedId, Record};
use crate::store::checksum::crc32;
use crate::targets::WriteIndices;

const HEAD_BYTES: usize = 12;
const ID_BYTES: usize = 16 + ID_LEN + 4;
/// Set in an id's target if it is borrowed.
const BORROWED: u32 = 1 << 31;

const START: u8 = b'H';
const NOTE: u8 = b'N';
const STRIKE: u8 = b'S';
const FORGET: u8 = b'F';
const CLOSED: u8 = b'C';

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    /// Begins every file. `boot` names the machine's current run, and is empty if that is not known.
    /// A *base* holds all that counts of the files before it.
    Start {
        boot: Box<str>,
        is_base: bool,
    },
    Record(Record),
    /// All before it is on disk.
    Closed,
}

impl Frame {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_bytes(0, HEAD_BYTES);
        match self {
            Self::Start { boot, is_base } => {
                out.put_slice(&[START, u8::from(*is_base)]);
                put_text(out, boot);
            }
            Self::Record(Record::Note(note)) => put_note(out, note),
            Self::Record(Record::Strike(serial)) => {
                out.put_u8(STRIKE);
                out.put_u64_le(*serial);
            }
            Self::Record(Record::Forget(ids)) => {
                out.put_u8(FORGET);
                out.put_slice(ids.as_flattened());
            }
            Self::Closed => out.put_u8(CLOSED),
        }
        let (mut head, body) = out[start..].split_at_mut(HEAD_BYTES);
        let length = body.len() as u32;
        for word in [length, !length, crc32(&[body])] {
            head.put_u32_le(word);
        }
    }

    /// The next frame, or `None` at the end. A frame that is cut off is damage, since it may be a
    /// strike that was once whole.
    pub fn read(source: &mut impl BufRead) -> io::Result<Option<Self>> {
        if source.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut next = |bytes: usize| {
            let mut buffer = Vec::with_capacity(bytes.min(1 << 20));
            source.take(bytes as u64).read_to_end(&mut buffer)?;
            (buffer.len() == bytes).then_some(buffer).ok_or_else(|| damaged("it is cut off"))
        };
        let head = next(HEAD_BYTES)?;
        let mut head = &head[..];
        let [length, inverse, sum] = [(); 3].map(|()| head.get_u32_le());
        if length != !inverse {
            return Err(damaged("a length is wrong"));
        }
        let body = next(length as usize)?;
        if crc32(&[&body]) != sum {
            return Err(damaged("a checksum is wrong"));
        }
        decode(&body).map(Some).ok_or_else(|| damaged("a record is of no known form"))
    }
}

pub fn damaged(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged: {cause}"))
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_u32_le(text.len() as u32);
    out.put_slice(text.as_bytes());
}

fn put_note(out: &mut Vec<u8>, note: &Note) {
    out.put_u8(NOTE);
    out.put_u64_le(note.serial);
    out.put_slice(&note.sender.to_bytes());
    out.put_u64_le(note.expires.as_millis() as u64);
    out.put_u32_le(note.targets.len() as u32);
    for (target, indices) in &note.targets {
        put_text(out, target);
        out.put_slice(&[u8::from(indices.is_incomplete), indices.names().count() as u8]);
        indices.names().for_each(|name| put_text(out, name));
        put_text(out, indices.routing.as_deref().unwrap_or_default());
    }
    out.reserve(note.ids.len() * ID_BYTES);
    for noted in &note.ids {
        out.extend_from_slice(&noted.fingerprint.to_bytes());
        out.extend_from_slice(&noted.id);
        out.put_u32_le(noted.target | if noted.is_borrowed { BORROWED } else { 0 });
    }
}

fn decode(mut body: &[u8]) -> Option<Frame> {
    let body = &mut body;
    Some(match body.try_get_u8().ok()? {
        START => Frame::Start { is_base: body.try_get_u8().ok()? != 0, boot: text(body)?.into() },
        NOTE => Frame::Record(Record::Note(note(body)?)),
        STRIKE => Frame::Record(Record::Strike(body.try_get_u64_le().ok()?)),
        FORGET => Frame::Record(Record::Forget(body.as_chunks().0.to_vec())),
        CLOSED => Frame::Closed,
        _ => return None,
    })
}

fn array<const N: usize>(body: &mut &[u8]) -> Option<[u8; N]> {
    body.split_off(..N)?.try_into().ok()
}

fn text<'a>(body: &mut &'a [u8]) -> Option<&'a str> {
    let length = body.try_get_u32_le().ok()? as usize;
    str::from_utf8(body.split_off(..length)?).ok()
}

fn note(body: &mut &[u8]) -> Option<Note> {
    let serial = body.try_get_u64_le().ok()?;
    let sender = Digest::from_bytes(array(body)?);
    let expires = Duration::from_millis(body.try_get_u64_le().ok()?);
    let mut targets = Vec::new();
    for _ in 0..body.try_get_u32_le().ok()? {
        let (target, [is_incomplete, count]) = (text(body)?, array(body)?);
        let names: Option<Vec<_>> = (0..count).map(|_| text(body)).collect();
        let routing = Some(text(body)?).filter(|it| !it.is_empty());
        let indices = WriteIndices::new(names?, is_incomplete != 0).with_routing(routing);
        targets.push((target.into(), indices));
    }
    let mut ids = Vec::with_capacity(body.len() / ID_BYTES);
    while !body.is_empty() {
        let (fingerprint, id) = (Digest::from_bytes(array(body)?), array(body)?);
        let word = body.try_get_u32_le().ok()?;
        let target = Some(word & !BORROWED).filter(|it| (*it as usize) < targets.len())?;
        ids.push(NotedId { fingerprint, id, target, is_borrowed: word & BORROWED != 0 });
    }
    Some(Note { serial, sender, expires, targets, ids })
}

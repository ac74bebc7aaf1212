//! Turns valid samples into inputs that are nearly valid.

use std::fmt;
use std::ops::{Deref, Range};

use fastrand::Rng;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::seeds::{one_in, pick};

/// Separated by spaces, as are the other dictionaries.
pub const NUMBERS: &str = "0 -0 1 -1 007 0.5 1e308 1e999 5e-324 65535 65536 2147483647 2147483648 \
    4294967295 4294967296 9223372036854775807 -9223372036854775808 18446744073709551615 \
    18446744073709551616";
const UNITS: [&str; 6] = ["", "", "s", "d", "ms", "nanos"];
const VALUES: &str = r#"null true false {} [] [{}] {"":{}} "" "*" "\"" "\\" "\u0000" "\ud800"
    "é😀" "}},{\"index\":{" ",\"status\":1" "a,b" "<a{now/d}>""#;
const TOKENS: &[&[u8]] = &[
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b":",
    b"\"",
    b"\\",
    b" ",
    b"\n",
    b"\r\n",
    b"\0",
    b"\\u",
    b"}},{\"",
    b"\xEF\xBB\xBF",
    b"\xC3\xA9",
    b"\xC3",
    b"\xFF",
    b"\xED\xA0\x80",
];
/// Around serde_json's limit and the filter's, and enough to overflow a stack without one.
const DEPTHS: [usize; 6] = [2, 20, 120, 130, 1200, 20_000];

/// Prints itself when a panic unwinds past it.
pub struct Input(pub Vec<u8>);

impl Input {
    /// As a look-up gets it: only an object is passed on.
    pub fn object(&self) -> Option<Value> {
        serde_json::from_slice(self).ok().filter(Value::is_object)
    }
}

impl Deref for Input {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Input {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.2000}", String::from_utf8_lossy(self))
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("input: {self}");
        }
    }
}

pub fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(bytes).is_ok()
}

pub fn word<'a>(rng: &mut Rng, dictionary: &'a str) -> &'a str {
    pick(rng, &dictionary.split_whitespace().collect::<Vec<_>>())
}

/// One of `samples` after up to four mutations, most of which keep JSON valid.
pub fn json(rng: &mut Rng, samples: &[&str]) -> Input {
    let mut bytes = Vec::from(pick(rng, samples));
    for _ in 0..pick(rng, &[0, 1, 1, 1, 2, 2, 3, 4]) {
        let donor = pick(rng, samples).as_bytes();
        if one_in(rng, 3) {
            mutate_bytes(rng, &mut bytes, donor);
        } else {
            mutate_structure(rng, &mut bytes, donor);
        }
    }
    Input(bytes)
}

/// One mutation that knows no format. `donor` gives the pieces to splice in.
pub fn mutate_bytes(rng: &mut Rng, bytes: &mut Vec<u8>, donor: &[u8]) {
    let range = short_range(rng, bytes.len());
    let point = range.start..range.start;
    let (range, new) = match rng.u8(..7) {
        0 => (range.start..bytes.len(), Vec::new()),
        1 => (range, Vec::new()),
        2 => (point, bytes[range].repeat(rng.usize(1..4))),
        3 => (range, donor[short_range(rng, donor.len())].into()),
        4 => (range.start..range.end.min(range.start + 1), vec![rng.u8(..)]),
        _ => (point, pick(rng, TOKENS).into()),
    };
    bytes.splice(range, new);
}

fn short_range(rng: &mut Rng, length: usize) -> Range<usize> {
    let start = rng.usize(..=length);
    start..length.min(start + rng.usize(1..40))
}

/// Works on the text, since a `Value` would lose the order of keys and could not hold `1e999`.
fn mutate_structure(rng: &mut Rng, bytes: &mut Vec<u8>, donor: &[u8]) {
    let Some((key, value)) = find_member(rng, bytes) else { return };
    let Some((other_key, other_value)) = find_member(rng, donor) else { return };
    let (range, new) = match rng.u8(..12) {
        0..4 if bytes[value.start] == b'"' => {
            (value, format!("\"{}{}\"", word(rng, NUMBERS), pick(rng, &UNITS)).into())
        }
        0..4 => (value, word(rng, NUMBERS).into()),
        4..6 => (value, word(rng, VALUES).into()),
        6 => (value, donor[other_value].into()),
        7 => (key, donor[other_key].into()),
        8 => (key.start..key.start, [&donor[other_key.start..other_value.end], b","].concat()),
        9 => {
            let has_next = bytes.get(value.end) == Some(&b',');
            let has_previous = !has_next && bytes[..key.start].ends_with(b",");
            (key.start - usize::from(has_previous)..value.end + usize::from(has_next), Vec::new())
        }
        10 => (value.start..value.start, b" ".into()),
        _ => {
            let in_object = [b"{", &bytes[key]].concat();
            let (open, close) = pick(rng, &[(&b"["[..], b"]"), (&in_object[..], b"}")]);
            let most = if one_in(rng, 8) { DEPTHS.len() } else { 3 };
            let depth = pick(rng, &DEPTHS[..most]);
            (value.clone(), [&open.repeat(depth), &bytes[value], &close.repeat(depth)].concat())
        }
    };
    bytes.splice(range, new);
}

/// The key, with its quotes and colon, and the value of some member at any depth.
fn find_member(rng: &mut Rng, json: &[u8]) -> Option<(Range<usize>, Range<usize>)> {
    let key_end = rng.choice(memchr::memmem::find_iter(json, b"\":").collect::<Vec<_>>())?;
    let (key_start, start) = (memchr::memrchr(b'"', &json[..key_end])?, key_end + 2);
    let mut values = serde_json::Deserializer::from_slice(&json[start..]).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some((key_start..start, start..start + values.byte_offset()))
}

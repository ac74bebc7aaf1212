//! Random JSON that looks as much like a reply's own structure as it can, and random damage.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::seeds::{one_in, pick};

pub const OPS: [&str; 4] = ["index", "create", "update", "delete"];

const FRAGMENTS: [&str; 16] = [
    "a",
    "1",
    " ",
    "\"",
    "\\",
    "\n",
    "é",
    "😀",
    ":",
    ",",
    "[",
    "}}",
    "}},{",
    "}}]}",
    r#"}},{"index":{"#,
    r#""items":["#,
];

pub fn text(rng: &mut Rng) -> String {
    (0..rng.usize(1..=3)).map(|_| pick(rng, &FRAGMENTS)).collect()
}

pub fn value(rng: &mut Rng, names: &[&str], depth: usize) -> Value {
    match rng.u8(..if depth == 0 { 3 } else { 8 }) {
        0 => text(rng).into(),
        1 => rng.i16(..).into(),
        2 => pick(rng, &[&json!(null), &json!(true), &json!(1.5)]).clone(),
        3 | 4 => (0..rng.usize(..4)).map(|_| value(rng, names, depth - 1)).collect(),
        _ => object(rng, names, depth - 1),
    }
}

pub fn object(rng: &mut Rng, names: &[&str], depth: usize) -> Value {
    let count = rng.usize(..4);
    let member = |_| {
        let name = if one_in(rng, 10) { text(rng) } else { pick(rng, names).into() };
        (name, value(rng, names, depth))
    };
    Value::Object((0..count).map(member).collect())
}

/// Changes a few bytes, mostly to ones that mean something in JSON.
pub fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    for _ in 0..rng.usize(1..=3) {
        let byte =
            if one_in(rng, 4) { rng.u8(..) } else { pick(rng, b"{}[]\":,\\\n\r \t/*0-e\x0c") };
        let at = rng.usize(..=bytes.len());
        let end = (at + rng.usize(1..20)).min(bytes.len());
        match rng.u8(..5) {
            0 if at < bytes.len() => bytes[at] = byte,
            1 if at < bytes.len() => _ = bytes.remove(at),
            2 => _ = bytes.drain(at..end),
            3 => _ = bytes.splice(at..at, bytes[at..end].to_vec()),
            _ => bytes.insert(at, byte),
        }
    }
}

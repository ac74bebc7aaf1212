//! Collects a reply within a limit on its size.
//!
//! The errors in a bulk reply quote documents, so it can be many times the size of its request.
//! Giving it up would leave every action's outcome unknown. So past a first limit, the long texts
//! inside errors are cut short, and every item keeps its status and its error's type.

use bytes::Bytes;

/// What is kept of each string in an error. Every error type is shorter.
const KEPT_BYTES: usize = 96;
/// An item's members lie inside the reply, its list, the item and the item's op.
const ITEM_DEPTH: usize = 4;

#[derive(Debug, thiserror::Error)]
#[error("its reply is larger than bulkweir's `memory` setting allows")]
pub struct ReplyTooLarge;

pub struct ReplyBuffer {
    bytes: Vec<u8>,
    unabridged_bytes: usize,
    max_bytes: usize,
    /// Set once `unabridged_bytes` have been passed.
    position: Option<Position>,
}

impl ReplyBuffer {
    /// For a reply that is kept exactly as it is.
    pub fn exact(max_bytes: usize) -> Self {
        Self { bytes: Vec::new(), unabridged_bytes: usize::MAX, max_bytes, position: None }
    }

    /// For a bulk reply whose errors are cut short after `bytes`. It may take twice that in all.
    pub fn abridging(bytes: usize) -> Self {
        Self { unabridged_bytes: bytes, ..Self::exact(bytes.saturating_mul(2)) }
    }

    pub fn expect(&mut self, announced_bytes: usize) {
        self.bytes.reserve_exact(announced_bytes.min(self.max_bytes));
    }

    pub fn push(&mut self, more: &[u8]) -> Result<(), ReplyTooLarge> {
        let is_json = self.bytes.starts_with(b"{");
        if self.position.is_none() && self.bytes.len() > self.unabridged_bytes && is_json {
            let position = self.position.insert(Position::default());
            self.bytes.iter().for_each(|byte| _ = position.step(*byte));
            position.is_cutting = false;
        }
        match &mut self.position {
            Some(position) => self.bytes.extend(more.iter().filter(|byte| position.step(**byte))),
            None => self.bytes.extend_from_slice(more),
        }
        if self.bytes.len() > self.max_bytes { Err(ReplyTooLarge) } else { Ok(()) }
    }

    pub fn finish(self) -> Bytes {
        self.bytes.into()
    }
}

/// A copy of items that are joined by commas, with the long texts in their errors cut short.
pub fn abridge_items(items: &[u8]) -> Vec<u8> {
    let mut position = Position { depth: ITEM_DEPTH - 2, ..Position::default() };
    let mut abridged: Vec<_> = items.iter().copied().filter(|byte| position.step(*byte)).collect();
    abridged.shrink_to_fit();
    abridged
}

/// Where in the JSON the next byte falls.
#[derive(Default)]
struct Position {
    depth: usize,
    /// The start of the latest string among an item's members. Before an object, it is the key.
    member: Vec<u8>,
    /// The length so far of the string that is open.
    string_bytes: Option<usize>,
    /// How many bytes of an escape sequence are still to come. A `u` adds four.
    escape_bytes: usize,
    is_after_backslash: bool,
    is_cutting: bool,
}

impl Position {
    /// Moves past `byte`, and tells whether to keep it.
    fn step(&mut self, byte: u8) -> bool {
        let Some(length) = self.string_bytes else {
            match byte {
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                b'"' => self.string_bytes = Some(0),
                _ => {}
            }
            if byte == b'"' && self.depth == ITEM_DEPTH {
                self.member.clear();
            }
            return true;
        };
        let is_escaped = self.escape_bytes > 0;
        if byte == b'"' && !is_escaped {
            (self.string_bytes, self.is_cutting) = (None, false);
            return true;
        }
        let starts_character = !is_escaped && !(0x80..0xC0).contains(&byte);
        let is_in_error = self.depth > ITEM_DEPTH && self.member == b"error";
        self.is_cutting |= is_in_error && starts_character && length >= KEPT_BYTES;
        let starts_escape = byte == b'\\' && !is_escaped;
        self.escape_bytes = match byte {
            b'u' if self.is_after_backslash => 4,
            _ => self.escape_bytes.saturating_sub(1) + usize::from(starts_escape),
        };
        self.is_after_backslash = starts_escape;
        if self.depth == ITEM_DEPTH && length <= b"error".len() {
            self.member.push(byte);
        }
        self.string_bytes = Some(length + 1);
        !self.is_cutting
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_the_texts_of_late_errors_are_cut_wherever_the_pieces_end() {
        let long = "é\"\u{1}{x".repeat(200);
        let error = json!({"type": "t", "reason": long, "caused_by": {"reason": long}});
        let failed = json!({"index": {"_id": "i".repeat(200), "status": 400, "error": error}});
        let found = json!({"update": {"status": 200, "get": {"_source": {"error": {"a": long}}}}});
        let mut items = vec![failed.clone(); 12];
        items.push(found.clone());
        let whole = json!({"errors": true, "items": items}).to_string();
        for piece_bytes in 1..40 {
            let mut buffer = ReplyBuffer::abridging(whole.len() / 3);
            whole.as_bytes().chunks(piece_bytes).for_each(|piece| buffer.push(piece).unwrap());
            let reply: Value = serde_json::from_slice(&buffer.finish()).unwrap();
            assert_eq!((&reply["items"][0], &reply["items"][12]), (&failed, &found));
            let last = &reply["items"][11]["index"];
            assert_eq!(
                (&last["_id"], &last["error"]["type"]),
                (&failed["index"]["_id"], &json!("t"))
            );
            let reason = last["error"]["caused_by"]["reason"].as_str().unwrap();
            assert!(long.starts_with(reason) && (20..=KEPT_BYTES).contains(&reason.len()));
        }
    }

    #[test]
    fn what_cannot_be_cut_has_a_limit() {
        let mut buffer = ReplyBuffer::abridging(10);
        assert!(buffer.push(&[0; 20]).is_ok() && buffer.push(&[0]).is_err());
    }
}

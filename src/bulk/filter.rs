//! `filter_path`. The proxy applies it itself, because a filtered reply can lose whole items.
//!
//! This is a bit-parallel NFA: each dotted path is a chain of states, and the active states are the
//! bits of a word. So filtering is one pass that allocates nothing but its output.

use std::borrow::Cow;

use wildmatch::WildMatchPattern;

use super::scan::{string_length, value_length};

/// The nesting limit: more than the servers accept in a document, and safe for the stack.
const MAX_DEPTH: usize = 1100;

#[derive(Debug)]
enum Step {
    Name(Box<str>),
    AnyName,
    Pattern(WildMatchPattern<'*', '\0'>),
    AnyDepth,
}

#[derive(Debug, Default)]
pub struct Filter {
    steps: Vec<Step>,
    /// Sets of steps, by bit position.
    first: u128,
    last: u128,
    excluding: u128,
    has_inclusions: bool,
}

/// A filter that is invalid, has escapes, or has more than 128 names: the cluster must apply it.
#[derive(Debug, Eq, PartialEq)]
pub struct Unsupported;

#[derive(Clone, Copy)]
struct State {
    alive: u128,
    is_included: bool,
}

impl Filter {
    /// `None` for a value that filters nothing.
    pub fn parse(value: &str) -> Result<Option<Self>, Unsupported> {
        let mut filter = Self::default();
        for path in value.split(',').map(str::trim).filter(|path| !path.is_empty()) {
            let excluded = path.strip_prefix('-');
            filter.has_inclusions |= excluded.is_none();
            for (position, name) in excluded.unwrap_or(path).split('.').enumerate() {
                let bit = 1_u128.checked_shl(filter.steps.len() as u32).ok_or(Unsupported)?;
                filter.first |= if position == 0 { bit } else { 0 };
                filter.excluding |= if excluded.is_some() { bit } else { 0 };
                filter.steps.push(match name {
                    "**" => Step::AnyDepth,
                    "*" => Step::AnyName,
                    _ if name.is_empty() || name != name.trim() || name.contains(['\\', '\0']) => {
                        return Err(Unsupported);
                    }
                    _ if name.contains('*') => Step::Pattern(WildMatchPattern::new(name)),
                    _ => Step::Name(name.into()),
                });
            }
            filter.last |= 1 << (filter.steps.len() - 1);
        }
        Ok((!filter.steps.is_empty()).then_some(filter))
    }

    /// Filters a reply that is given in two parts, so that a large one need not be joined first:
    /// an object with the other fields, and the items joined by commas.
    pub(super) fn apply(&self, fields: &[u8], items: &[u8]) -> Vec<u8> {
        const KEY: &[u8] = b"\"items\"";
        let root = self.root();
        let mut pass = Pass { filter: self, rest: fields, out: Vec::new() };
        if pass.value(root, 0) {
            pass.out.pop();
        }
        if let Some(state) = self.enter(root, KEY) {
            let before = pass.out.len();
            pass.push_key(if before == 0 { b'{' } else { b',' }, KEY);
            pass.rest = items.trim_ascii_start();
            if !pass.members(*b"[]", state, 1) {
                pass.out.truncate(before);
            }
        }
        pass.out.extend_from_slice(if pass.out.is_empty() { b"{}" } else { b"}" });
        pass.out
    }

    pub fn apply_to_object(&self, json: &[u8]) -> Vec<u8> {
        let mut pass = Pass { filter: self, rest: json, out: Vec::new() };
        if pass.value(self.root(), 0) { pass.out } else { b"{}".into() }
    }

    fn root(&self) -> State {
        State { alive: self.first, is_included: !self.has_inclusions }
    }

    /// The state inside the field `key`, which has its quotes. `None` if it is left out.
    fn enter(&self, state: State, key: &[u8]) -> Option<State> {
        let name = unquote(key);
        let mut next = State { alive: 0, ..state };
        let mut unvisited = state.alive;
        while unvisited != 0 {
            let position = unvisited.trailing_zeros();
            let bit = 1 << position;
            unvisited &= !bit;
            let matches = match &self.steps[position as usize] {
                Step::Name(wanted) => wanted.as_bytes() == &*name,
                Step::Pattern(pattern) => pattern.matches(&String::from_utf8_lossy(&name)),
                Step::AnyName => true,
                Step::AnyDepth if self.last & bit != 0 => true,
                Step::AnyDepth => {
                    next.alive |= bit;
                    unvisited |= bit << 1;
                    false
                }
            };
            match (matches, self.last & bit != 0, self.excluding & bit != 0) {
                (false, ..) => {}
                (true, false, _) => next.alive |= bit << 1,
                (true, true, false) => next.is_included = true,
                (true, true, true) => return None,
            }
        }
        if next.is_included {
            next.alive &= self.excluding;
        }
        (next.is_included || next.alive & !self.excluding != 0).then_some(next)
    }
}

fn unquote(key: &[u8]) -> Cow<'_, [u8]> {
    if key.contains(&b'\\')
        && let Ok(name) = serde_json::from_slice::<String>(key)
    {
        return name.into_bytes().into();
    }
    key.get(1..key.len() - 1).unwrap_or_default().into()
}

struct Pass<'a> {
    filter: &'a Filter,
    /// Starts at a token.
    rest: &'a [u8],
    out: Vec<u8>,
}

impl<'a> Pass<'a> {
    /// Filters one value, and tells whether anything is left of it.
    fn value(&mut self, state: State, depth: usize) -> bool {
        let brackets = match self.rest.first() {
            Some(b'{') => Some(*b"{}"),
            Some(b'[') => Some(*b"[]"),
            _ => None,
        };
        if let Some(brackets) = brackets.filter(|_| state.alive != 0 && depth < MAX_DEPTH) {
            self.take(1);
            return self.members(brackets, state, depth);
        }
        let value = self.take(value_length(self.rest));
        if state.is_included {
            self.out.extend_from_slice(value);
        }
        state.is_included
    }

    /// Goes on from just after the opening bracket.
    fn members(&mut self, [open, close]: [u8; 2], state: State, depth: usize) -> bool {
        let start = self.out.len();
        while self.rest.first().is_some_and(|byte| *byte != close) {
            let before = self.out.len();
            let separator = if before == start { open } else { b',' };
            if open == b'[' {
                self.out.push(separator);
                self.keep_if_filled(before, state, depth);
            } else {
                let key = self.take(string_length(self.rest));
                self.take(":".len());
                if let Some(inside) = self.filter.enter(state, key) {
                    self.push_key(separator, key);
                    self.keep_if_filled(before, inside, depth);
                } else {
                    self.take(value_length(self.rest));
                }
            }
            if self.rest.first() == Some(&b',') {
                self.take(1);
            }
        }
        self.take(1);
        let is_filled = self.out.len() > start;
        if is_filled {
            self.out.push(close);
        }
        is_filled
    }

    fn push_key(&mut self, separator: u8, key: &[u8]) {
        self.out.push(separator);
        self.out.extend_from_slice(key);
        self.out.push(b':');
    }

    fn keep_if_filled(&mut self, before: usize, state: State, depth: usize) {
        if !self.value(state, depth + 1) {
            self.out.truncate(before);
        }
    }

    fn take(&mut self, length: usize) -> &'a [u8] {
        let (taken, rest) = self.rest.split_at(length.min(self.rest.len()));
        self.rest = rest.trim_ascii_start();
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ITEMS: &str = r#"{"index":{"_shards":{"total":2},"status":201}},{"create":{"status":400,"error":{"type":"a","caused_by":{"type":"b"}}}}"#;

    /// The expected values are what OpenSearch 3.5 gives.
    #[test]
    fn filters_as_the_servers_do() {
        for (filter, expected) in [
            ("**", &*format!(r#"{{"took":3,"errors":true,"items":[{ITEMS}]}}"#)),
            ("-items.*", r#"{"took":3,"errors":true}"#),
            ("-items.**", r#"{"took":3,"errors":true}"#),
            ("it*s.in*.status, took,", r#"{"took":3,"items":[{"index":{"status":201}}]}"#),
            (
                "items.**.caused_by",
                r#"{"items":[{"create":{"error":{"caused_by":{"type":"b"}}}}]}"#,
            ),
            ("items.*._shards,-**.total", "{}"),
            ("items.*.status.**", "{}"),
        ] {
            let filtered = Filter::parse(filter)
                .unwrap()
                .unwrap()
                .apply(br#"{"took":3,"errors":true}"#, ITEMS.as_bytes());
            assert_eq!(String::from_utf8(filtered).unwrap(), expected, "{filter}");
        }
    }

    #[test]
    fn doubtful_filters_are_left_to_the_cluster() {
        for filter in ["-", "a..b", r"a\.b", &["a"; 129].join(",")] {
            assert_eq!(Filter::parse(filter).unwrap_err(), Unsupported, "{filter}");
        }
        assert!(Filter::parse(" ,").unwrap().is_none());
    }
}

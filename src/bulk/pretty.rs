//! Indents JSON as the servers do for `pretty`, leaving every token's bytes alone.

use std::borrow::Cow;

use super::scan::string_length;

/// Deeper levels are indented like this one. Otherwise the output would grow with the square of
/// the depth, and 200 kB of brackets would take 20 GB.
const MAX_INDENTED_DEPTH: usize = 64;

/// `json` must be valid.
pub(super) fn prettify(json: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(json.len() * 2);
    let mut depth = 0_usize;
    let mut rest = json.trim_ascii_start();
    while let Some(&byte) = rest.first() {
        let length = if byte == b'"' { string_length(rest) } else { 1 };
        let (token, after) = rest.split_at(length);
        rest = after.trim_ascii_start();
        match byte {
            b'{' | b'[' if matches!(rest.first(), Some(b'}' | b']')) => {
                out.extend_from_slice(&[byte, b' ', rest[0]]);
                rest = rest[1..].trim_ascii_start();
            }
            b'{' | b'[' => {
                out.push(byte);
                depth += 1;
                new_line(&mut out, depth);
            }
            b'}' | b']' => {
                depth = depth.saturating_sub(1);
                new_line(&mut out, depth);
                out.push(byte);
            }
            b',' => {
                out.push(byte);
                new_line(&mut out, depth);
            }
            b':' => out.extend_from_slice(b" : "),
            _ => out.extend_from_slice(token),
        }
    }
    out.push(b'\n');
    out
}

fn new_line(out: &mut Vec<u8>, depth: usize) {
    out.push(b'\n');
    out.resize(out.len() + depth.min(MAX_INDENTED_DEPTH) * 2, b' ');
}

/// Drops the line breaks of valid JSON, which are all between its tokens, and the indentation.
pub fn on_one_line(json: &[u8]) -> Cow<'_, [u8]> {
    match memchr::memchr2(b'\n', b'\r', json) {
        None => json.into(),
        Some(_) => json
            .split(|byte| b"\n\r".contains(byte))
            .flat_map(<[u8]>::trim_ascii)
            .copied()
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn layout_is_the_servers() {
        let pretty = super::prettify(br#"{"a":[1.0,{}],"b{":"\",[","c":[ ]}"#);
        let expected =
            "{\n  \"a\" : [\n    1.0,\n    { }\n  ],\n  \"b{\" : \"\\\",[\",\n  \"c\" : [ ]\n}\n";
        assert_eq!(String::from_utf8(pretty).unwrap(), expected);
    }

    #[test]
    fn deep_nesting_is_not_indented_without_bound() {
        let json = "[".repeat(2000) + &"]".repeat(2000);
        assert!(super::prettify(json.as_bytes()).len() < json.len() * 150);
    }
}

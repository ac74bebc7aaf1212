//! Steps through JSON that the cluster wrote without parsing it. The text may break off anywhere.

/// The length, with both quotes, of the string that `json` starts with.
pub(super) fn string_length(json: &[u8]) -> usize {
    let mut at = 1;
    while let Some(byte) = json.get(at) {
        match byte {
            b'"' => return at + 1,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    json.len()
}

/// The length of the value that `json` starts with. At least 1, so that a scan always advances.
pub(super) fn value_length(json: &[u8]) -> usize {
    let mut depth = 0_usize;
    let mut at = 0;
    while let Some(byte) = json.get(at) {
        match byte {
            b'"' => at += string_length(&json[at..]) - 1,
            b'{' | b'[' => depth += 1,
            b',' | b'}' | b']' if depth == 0 => break,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at.max(1)
}

/// The key and the value of each member of an object, and where in `json` it ends.
pub fn members(json: &[u8]) -> impl Iterator<Item = (&[u8], &[u8], usize)> {
    let mut rest = json.trim_ascii_start().strip_prefix(b"{");
    std::iter::from_fn(move || {
        let from_key = rest.take()?.trim_ascii_start();
        let (key, after) = from_key.split_at(string_length(from_key).min(from_key.len()));
        let from_value = after.trim_ascii_start().strip_prefix(b":")?;
        let (value, after) = from_value.split_at_checked(value_length(from_value))?;
        rest = after.strip_prefix(b",");
        Some((
            key.strip_prefix(b"\"")?.strip_suffix(b"\"")?,
            value.trim_ascii(),
            json.len() - after.len(),
        ))
    })
}

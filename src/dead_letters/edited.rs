//! Reads the letters of a file that someone has edited. Pure.

use serde_json::Deserializer;

use super::replay::Resend;
use crate::store::Letter;

/// All of them, or what is wrong with the first that cannot be sent. A letter may be spread over
/// several lines, as `jq` prints it.
pub fn read(bytes: &[u8]) -> Result<Vec<Letter>, String> {
    let bytes = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
    if bytes.iter().take(4).any(|byte| *byte == 0) {
        return Err("it is in UTF-16 or UTF-32; save it as UTF-8".into());
    }
    if bytes.trim_ascii_start().starts_with(b"[") {
        return Err(
            "it is a JSON array; expected one object for each letter, as `list` prints them".into(),
        );
    }
    let (mut stream, mut letters) =
        (Deserializer::from_slice(bytes).into_iter::<Letter>(), Vec::new());
    while let Some(letter) = stream.next() {
        let letter = letter.map_err(|cause| cause.to_string())?;
        if let Err(cause) = Resend::of(&letter) {
            let line = memchr::memchr_iter(b'\n', &bytes[..stream.byte_offset()]).count() + 1;
            return Err(format!("the letter that ends on line {line} cannot be sent: {cause}"));
        }
        letters.push(letter);
    }
    Ok(letters)
}

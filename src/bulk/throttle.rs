//! Rejections for load that do not come as a 429.

use http::StatusCode;

/// Whether this is the plain-text 403 with which Amazon's gateway turns a call away, before the
/// cluster has seen it. Only the start counts, since the cluster's own 403 can quote any text.
pub fn is_throttled(status: StatusCode, body: &[u8]) -> bool {
    let text = body.trim_ascii_start();
    let text = text.strip_prefix(b"403 ").unwrap_or(text);
    status == StatusCode::FORBIDDEN
        && text.starts_with(b"Request throttled due to too many requests")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_amazons_own_403_is_a_throttle() {
        let phrase = "Request throttled due to too many requests";
        let quoted = format!(r#"{{"error":{{"type":"security_exception","reason":"{phrase}"}}}}"#);
        for (status, body, expected) in [
            (403, &*format!("403 {phrase} /_bulk\n"), true),
            (403, phrase, true),
            (403, &quoted, false),
            (403, "403 Forbidden", false),
            (200, phrase, false),
        ] {
            let status = StatusCode::from_u16(status).unwrap();
            assert_eq!(is_throttled(status, body.as_bytes()), expected, "{status} {body}");
        }
    }
}

//! A dead letter: an action that the cluster has refused, as one JSON object. Pure.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::bulk::{Digest, ErrorDetail, Failure, on_one_line};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Letter {
    /// The same if an action is refused again after a crash.
    pub id: String,
    /// When its client sent it.
    pub time: String,
    pub client: String,
    /// The user or key id that it was sent with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Box<str>>,
    pub index: String,
    pub status: u16,
    pub error: Option<Box<RawValue>>,
    /// Set for a single-document call, which has no `action`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// Empty for what is left of a damaged record.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<Box<RawValue>>,
    /// The document has the first of these three forms that keeps its bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_base64: Option<String>,
}

impl Letter {
    /// `time` is since the Unix epoch.
    pub fn new(id: Digest, time: Duration, client: &str, index: &str, failure: &Failure) -> Self {
        let error = str::from_utf8(&on_one_line(failure.error.as_bytes())).ok().and_then(as_json);
        Self {
            id: format!("{:032x}", u128::from_be_bytes(id.to_bytes())),
            time: humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + time).to_string(),
            client: client.into(),
            index: index.into(),
            status: failure.status,
            error: error.or_else(|| to_raw_value(&*failure.error).ok()),
            ..Self::default()
        }
    }

    /// `lines` are an action of a bulk to `url`, and its source if it has one.
    pub fn with_action(self, url: &str, lines: &[u8]) -> Self {
        let (line, source) = lines.split_at(memchr::memchr(b'\n', lines).map_or(0, |end| end + 1));
        let action =
            as_json(String::from_utf8_lossy(&on_one_line(line)).trim_start_matches('\u{feff}'));
        let source = source.strip_suffix(b"\n").map(|it| it.strip_suffix(b"\r").unwrap_or(it));
        let letter = Self { url: url.into(), action, ..self };
        match source {
            Some(source) => letter.with_source(source),
            None => letter,
        }
    }

    pub fn with_source(self, source: &[u8]) -> Self {
        let Ok(text) = str::from_utf8(source) else {
            return Self { source_base64: Some(STANDARD.encode(source)), ..self };
        };
        let may_be_kept = text.starts_with('{') && !text.contains(['\n', '\r']);
        match as_json(text).filter(|json| may_be_kept && json.get() == text) {
            Some(json) => Self { source: Some(json), ..self },
            None => Self { source_text: Some(text.into()), ..self },
        }
    }

    /// The document's bytes. An editor may have spread `source` over several lines.
    pub fn source_bytes(&self) -> Result<Option<Cow<'_, [u8]>>, &'static str> {
        match (&self.source, &self.source_text, &self.source_base64) {
            (None, None, None) => Ok(None),
            (Some(json), None, None) => Ok(Some(on_one_line(json.get().as_bytes()))),
            (None, Some(text), None) => Ok(Some(text.as_bytes().into())),
            (None, None, Some(encoded)) => STANDARD
                .decode(encoded)
                .map(|it| Some(it.into()))
                .or(Err("`source_base64` is not base64")),
            _ => Err("it has more than one of `source`, `source_text` and `source_base64`"),
        }
    }

    pub fn error_detail(&self) -> Option<ErrorDetail<'_>> {
        ErrorDetail::read(self.error.as_deref()?)
    }
}

fn as_json(text: &str) -> Option<Box<RawValue>> {
    serde_json::from_str(text).ok()
}

//! Reads the cluster's reply to a batch. Items stay the bytes that the cluster wrote.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use http::{HeaderMap, StatusCode};
use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::action::{Keyed, Op};
use super::scan::members;
use super::summary::Summary;

/// What a bulk reply has before its items is no longer than this.
const LONGEST_HEAD: usize = 128;
/// The longest refusal that is copied for each request of a batch.
const LONGEST_REFUSAL: usize = 2048;

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    /// The `error` of a whole-request failure, if the cluster rather than a gateway wrote one.
    pub fn error(&self) -> Option<&RawValue> {
        #[derive(Deserialize)]
        struct Failure<'a> {
            #[serde(borrow)]
            error: &'a RawValue,
        }
        let failure: Failure = serde_json::from_slice(&self.body).ok()?;
        ErrorDetail::read(failure.error).map(|_| failure.error)
    }

    /// Whether the body is whole JSON or plain text. If not, it may be an error of the cluster's in
    /// a form that the proxy does not read: compressed, cut off, SMILE, CBOR or YAML.
    pub fn is_legible(&self) -> bool {
        let Ok(text) = str::from_utf8(self.body.trim_ascii_start()) else { return false };
        let is_json = || serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
        !self.headers.contains_key(CONTENT_ENCODING)
            && !text.starts_with("---")
            && !text.starts_with(":)")
            && (!text.starts_with('{') || is_json())
    }

    /// False only for a reply that begins by saying that it has no errors.
    pub fn may_have_failed_items(&self) -> bool {
        let head = &self.body[..self.body.len().min(LONGEST_HEAD)];
        memchr::memmem::find(head, br#""errors":false"#).is_none()
    }

    pub fn refuses_credentials(&self) -> bool {
        matches!(self.status, StatusCode::UNAUTHORIZED | StatusCode::PROXY_AUTHENTICATION_REQUIRED)
    }

    /// The same refusal of credentials, for a call to `path_and_query`. Elasticsearch quotes the
    /// URL, and a batch's need not be its clients'. `None` for any other reply.
    pub fn for_call_to(&self, path_and_query: &str) -> Option<Self> {
        const QUOTE: &str = "for REST request [";
        if !self.refuses_credentials() || self.body.len() > LONGEST_REFUSAL {
            return None;
        }
        let body = str::from_utf8(&self.body).ok()?;
        let (quoted, _) = body.split_once(QUOTE)?.1.split_once("]\"")?;
        let own = serde_json::to_string(&format!("{path_and_query}]")).ok()?;
        let body = body.replace(&format!("{QUOTE}{quoted}]\""), &format!("{QUOTE}{}", &own[1..]));
        Some(Self { body: body.into(), ..self.clone() })
    }

    /// The `result` of a single-document call.
    pub fn result(&self) -> Option<&[u8]> {
        members(&self.body).find(|(key, ..)| *key == b"result")?.1.get(1..)
    }

    /// Whether a single-document call took effect. The delete of a missing one gets a 404.
    pub fn is_document_written(&self) -> bool {
        self.status.is_success()
            || (self.status == StatusCode::NOT_FOUND && self.result().is_some())
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct ErrorDetail<'a> {
    #[serde(borrow, rename = "type")]
    pub kind: Cow<'a, str>,
    pub reason: Option<String>,
    /// Present in an error about one shard.
    pub shard: Option<serde::de::IgnoredAny>,
    pub caused_by: Option<Box<ErrorDetail<'a>>>,
}

impl<'a> ErrorDetail<'a> {
    pub fn read(error: &'a RawValue) -> Option<Self> {
        serde_json::from_str(error.get()).ok()
    }

    /// This error and its causes.
    pub fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |error| error.caused_by.as_deref())
    }

    /// Whether this error or one of its causes has one of these types.
    pub fn is(&self, kinds: &[&str]) -> bool {
        self.chain().any(|error| kinds.contains(&&*error.kind))
    }

    /// What follows `phrase` in the first reason that has it.
    pub fn after(&self, phrase: &str) -> Option<&str> {
        self.chain().find_map(|error| Some(error.reason.as_deref()?.split_once(phrase)?.1))
    }

    pub fn says(&self, phrase: &str) -> bool {
        self.after(phrase).is_some()
    }
}

#[derive(Debug, Deserialize)]
pub struct Item<'a> {
    /// The whole entry of `items`, op included.
    #[serde(skip)]
    pub raw: &'a str,
    #[serde(skip)]
    pub op: Op,
    #[serde(borrow, rename = "_index")]
    pub index: Option<&'a RawValue>,
    #[serde(rename = "_id")]
    pub id: Option<&'a RawValue>,
    pub result: Option<&'a str>,
    pub status: u16,
    pub error: Option<&'a RawValue>,
    /// `used` if the document failed and a record of that was stored instead.
    pub failure_store: Option<&'a str>,
}

impl<'a> Item<'a> {
    pub fn read(raw: &'a str) -> Option<Self> {
        let (op, item) = serde_json::from_str::<Keyed<Self>>(raw).ok()?.into_parts();
        Some(Self { raw, op, ..item })
    }

    /// The first of a run of items.
    pub fn read_first(run: &'a [u8]) -> Option<Self> {
        let mut items = serde_json::Deserializer::from_slice(run).into_iter::<Keyed<Self>>();
        let (op, item) = items.next()?.ok()?.into_parts();
        Some(Self { raw: str::from_utf8(&run[..items.byte_offset()]).ok()?, op, ..item })
    }

    /// Reads items that are joined by commas.
    pub fn read_run(mut run: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let item = Self::read_first(run)?;
            run = run.get(item.raw.len() + 1..).unwrap_or_default();
            Some(item)
        })
    }

    pub fn index_name(&self) -> Option<String> {
        serde_json::from_str(self.index?.get()).ok()
    }

    pub fn id_text(&self) -> Option<String> {
        serde_json::from_str(self.id?.get()).ok()
    }

    /// Whether a pipeline dropped the document. Only an update is a `noop` for another reason.
    pub fn is_dropped(&self) -> bool {
        self.result == Some("noop") && self.op != Op::Update
    }

    pub fn has_id(&self, id: &[u8]) -> bool {
        self.id.is_some_and(|raw| raw.get().trim_matches('"').as_bytes() == id)
    }
}

/// A reply read item by item, which is needed only when something in it failed.
#[derive(Debug)]
pub struct Items<'a> {
    pub summary: Summary,
    pub list: Vec<Item<'a>>,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(default)]
    took: i64,
    ingest_took: Option<i64>,
    errors: bool,
    #[serde(borrow)]
    items: Vec<&'a RawValue>,
}

impl Envelope<'_> {
    fn summary(&self) -> Summary {
        Summary { took: self.took, ingest_took: self.ingest_took, errors: self.errors }
    }
}

impl<'a> Items<'a> {
    /// `None` unless the reply is whole and has exactly `expected` items.
    pub fn read(body: &'a [u8], expected: usize) -> Option<Self> {
        let envelope: Envelope = serde_json::from_slice(body).ok()?;
        let list =
            envelope.items.iter().map(|raw| Item::read(raw.get())).collect::<Option<Vec<_>>>()?;
        (list.len() == expected).then(|| Self { summary: envelope.summary(), list })
    }
}

/// A reply without errors, cut into the runs of items that each request gets.
pub struct FastPath<'a> {
    pub summary: Summary,
    pub runs: Vec<Range<usize>>,
    pub last: Item<'a>,
}

/// Cuts a compact reply without errors into runs of `counts` items, parsing only the last.
///
/// `None` means only that this fast path does not apply, so fall back to [`Items::read`].
pub fn split_fast_path(
    body: &[u8],
    counts: impl ExactSizeIterator<Item = usize>,
) -> Option<FastPath<'_>> {
    const LIST_START: &[u8] = b"\"items\":[";
    static SEAM: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"}},{\""));
    static GET: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\"get\""));

    let head = &body[..body.len().min(LONGEST_HEAD)];
    let first = memchr::memmem::find(head, LIST_START)? + LIST_START.len();
    let without_items = [&body[..first], b"]}"].concat();
    let summary = serde_json::from_slice::<Envelope>(&without_items).ok()?.summary();
    let list = body.strip_suffix(b"]}").filter(|list| list.ends_with(b"}}"))?;
    // The items of dropped documents may come back in the wrong order.
    let has_dropped = || memchr::memmem::find(list, br#""result":"noop""#).is_some();
    if summary.errors
        || !starts_item(&list[first..])
        || (summary.ingest_took.is_some() && has_dropped())
    {
        return None;
    }
    // A quote before a letter always opens a string, so no id or index name can fake a boundary.
    let mut last = first;
    let mut ends = SEAM
        .find_iter(&list[first..])
        .map(|seam| first + seam + "}}".len())
        .filter(|end| starts_item(&list[end + 1..]))
        .inspect(|end| last = end + 1)
        .chain([list.len()]);
    let mut start = first;
    let mut runs = Vec::with_capacity(counts.len());
    for count in counts {
        let end = ends.nth(count.checked_sub(1)?)?;
        runs.push(start..end);
        start = end + 1;
    }
    // An update's returned `_source` can fake an item boundary, and so hide a missing item.
    if ends.next().is_some() || GET.find(list).is_some() {
        return None;
    }
    // A reply that stops inside an id can still end in the right brackets.
    Item::read(str::from_utf8(&list[last..]).ok()?).map(|last| FastPath { summary, runs, last })
}

fn starts_item(bytes: &[u8]) -> bool {
    bytes.starts_with(b"{\"index\":{")
        || bytes.starts_with(b"{\"create\":{")
        || bytes.starts_with(b"{\"update\":{")
        || bytes.starts_with(b"{\"delete\":{")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_of_credentials_quotes_the_clients_url() {
        let reply = |status: u16, url: &str| {
            let reason = format!("unable to authenticate user [u] for REST request [{url}]");
            let error = serde_json::json!({"root_cause": [{"reason": reason}], "reason": reason});
            let (status, body) = (status.try_into().unwrap(), error.to_string().into());
            Reply { status, headers: HeaderMap::new(), body }
        };
        let own = "/a/_doc/[\"]";
        let reworded = reply(401, "/a/_bulk?timeout=1000ms").for_call_to(own);
        assert_eq!(reworded.unwrap().body, reply(401, own).body);
        assert!(reply(400, "/a/_bulk").for_call_to(own).is_none());
    }
}

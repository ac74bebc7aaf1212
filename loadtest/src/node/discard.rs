//! Answers a bulk with full-size successes while reading as little of it as possible.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::shape::Shape;
use super::{Flavour, Op};
use crate::message::{Outcome, Reply, Request};
use crate::server::MAX_BODY;

static ID: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(r#""_id":""#));
static INDEX: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(r#""_index":""#));

/// Expects compact action lines with no escaped quotes. Ids are echoed, since a proxy checks them.
pub(super) fn answer(request: &Request, flavour: Flavour) -> Outcome {
    let Ok(body) = request.inflated(MAX_BODY) else {
        return Outcome::Close;
    };
    let url_index =
        request.path().trim_end_matches('/').trim_end_matches("_bulk").trim_matches('/');
    let mut out = Vec::with_capacity(256 + body.len());
    out.extend_from_slice(match flavour {
        Flavour::Elasticsearch => br#"{"errors":false,"took":1,"items":["#,
        Flavour::OpenSearch => br#"{"took":1,"errors":false,"items":["#,
    });
    let mut ends = memchr::memchr_iter(b'\n', &body);
    let mut start = 0;
    while let Some(end) = ends.next() {
        let line = &body[start..end];
        start = end + 1;
        let Some(op) = line.split(|&byte| byte == b'"').nth(1).and_then(Op::named) else {
            continue;
        };
        if op != Op::Delete {
            let Some(end) = ends.next() else { break };
            start = end + 1;
        }
        let (result, status): (&[u8], &[u8]) = match op {
            Op::Index | Op::Create => (b"created", b"201}},"),
            Op::Update => (b"updated", b"200}},"),
            Op::Delete => (b"deleted", b"200}},"),
        };
        for part in [
            b"{\"",
            op.name().as_bytes(),
            br#"":{"_index":""#,
            value(line, &INDEX).unwrap_or(url_index.as_bytes()),
            br#"","_id":""#,
            value(line, &ID).unwrap_or(b"ZGlzY2FyZGVkLWRvYy0x"),
            br#"","_version":1,"result":""#,
            result,
            br#"","_shards":{"total":1,"successful":1,"failed":0},"_seq_no":1000000,"_primary_term":1,"status":"#,
            status,
        ] {
            out.extend_from_slice(part);
        }
    }
    out.pop_if(|last| *last == b',');
    out.extend_from_slice(b"]}");
    Outcome::Reply(Shape::of(request, flavour).apply(Reply::new(200, out)))
}

fn value<'a>(line: &'a [u8], key: &Finder<'_>) -> Option<&'a [u8]> {
    let rest = &line[key.find(line)? + key.needle().len()..];
    Some(&rest[..memchr::memchr(b'"', rest)?])
}

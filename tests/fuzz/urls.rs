//! Makes request heads and `filter_path` values from dictionaries, and mutates some of them.

use bulkweir::bulk::Filter;
use fastrand::Rng;
use http::request::Parts;
use http::{HeaderValue, Request};

use crate::mutate::{Input, NUMBERS, mutate_bytes, word};
use crate::seeds::{one_in, pick};

const NAMES: &str = "logs logs logs-2027.01.05 a,b* _all * %3Ca%7Bnow%2Fd%7D%3E 1 %22%0A%5C %FF % \
    %00 a+b é _search ..";
const VALUES: &str =
    "true false wait_for create index external 1s a+b %22 %FF % ; -took,items.** NaN";
const STEPS: &str = "* * ** ** items items index took errors status error type _shards total hits \
    timed_out _id it*s *_* é";
const HEADERS: [(&str, &str); 10] = [
    ("content-type", "application/x-ndjson; charset=UTF-8"),
    ("content-type", "application/vnd.elasticsearch+json; compatible-with=8"),
    ("accept", "application/vnd.elasticsearch+json; compatible-with=8"),
    ("accept", "*/*"),
    ("accept-encoding", "br, gzip;q=0.5"),
    ("content-encoding", "gzip"),
    ("authorization", "Basic YTpi"),
    ("authorization", "AWS4-HMAC-SHA256 Credential=a"),
    ("connection", "close"),
    ("x-tenant", "a"),
];

/// `calls` are a method and a path, in which `@` stands for a name. A parameter that ends in `=`
/// gets any value. `None` if the HTTP server would not pass it on.
pub fn head(rng: &mut Rng, calls: &[&str], parameters: &str) -> Option<(Parts, Input)> {
    let (method, path) = pick(rng, calls).split_once(' ')?;
    let mut url = String::from(path);
    while url.contains('@') {
        url = url.replacen('@', word(rng, NAMES), 1);
    }
    for position in 0..rng.usize(..4) {
        url.extend([if position == 0 { "?" } else { "&" }, word(rng, parameters)]);
        if url.ends_with('=') {
            let values = pick(rng, &[NUMBERS, VALUES]);
            url.push_str(word(rng, values));
        }
    }
    let url = Input(sometimes_mutated(rng, &url));
    let mut request = Request::builder().method(method).uri(&url[..]).body(()).ok()?;
    let headers = request.headers_mut();
    if !one_in(rng, 4) {
        headers.insert("content-type", HeaderValue::from_static("application/json"));
    }
    for _ in 0..rng.usize(..3) {
        let (name, value) = pick(rng, &HEADERS);
        headers.append(name, HeaderValue::from_bytes(&sometimes_mutated(rng, value)).ok()?);
    }
    Some((request.into_parts().0, url))
}

pub fn filter(rng: &mut Rng) -> (Option<Filter>, Input) {
    // A filter holds at most 128 names.
    let count = if one_in(rng, 20) { rng.usize(120..136) } else { rng.usize(1..7) };
    let mut text = String::from(pick(rng, &["", "", "-"]));
    for position in 0..count {
        let separator = if position == 0 { "" } else { pick(rng, &[".", ".", ".", ",", ",-"]) };
        text.extend([separator, word(rng, STEPS)]);
    }
    let text = Input(sometimes_mutated(rng, &text));
    (Filter::parse(&String::from_utf8_lossy(&text)).ok().flatten(), text)
}

fn sometimes_mutated(rng: &mut Rng, text: &str) -> Vec<u8> {
    let mut bytes = Vec::from(text);
    if one_in(rng, 4) {
        mutate_bytes(rng, &mut bytes, text.as_bytes());
    }
    bytes
}

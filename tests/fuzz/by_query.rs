//! By-query and reindex calls, and the throttle that is written into them.

use bulkweir::bulk::is_signed;
use bulkweir::guards::by_query::call::ByQueryCall;
use http::Uri;

use crate::mutate::{self, Input};
use crate::seeds::{explore, pick};
use crate::urls;

const CALLS: [&str; 3] = ["POST /@/_update_by_query", "POST /@/_delete_by_query", "POST /_reindex"];
const PARAMETERS: &str = "requests_per_second= slices= scroll_size= wait_for_completion= pretty";
const BODIES: [&str; 2] = [
    r#"{"source":{"index":"a","size":500,"query":{"term":{"n":1.10}}},"dest":{"index":"b"}}"#,
    r#"{"source":{"index":["a"]},"dest":{"index":"b"},"max_docs":5}"#,
];

fn scroll_size(uri: &Uri) -> Option<String> {
    let pairs = form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.filter(|(name, _)| name == "scroll_size").last().map(|(_, size)| size.into())
}

#[test]
fn a_throttled_call_has_the_rate_and_stays_valid() {
    explore(20_000, |rng, findings| {
        let Some((mut head, url)) = urls::head(rng, &CALLS, PARAMETERS) else { return };
        let Some(mut call) = ByQueryCall::read(&head.method, &head.uri) else { return };
        let plain = mutate::json(rng, &BODIES);
        call.read_body(&plain);
        findings.reach("a body names the target", &*call.indices == "b");
        findings.reach("a client asks for a rate", call.ceiling.is_some());

        // As the board does: the rule's share, or less if the client asked for less.
        let rate = call.ceiling.unwrap_or(f64::INFINITY).min(pick(rng, &[0.3, 50.0, 1e9]));
        let (own_size, mut body) = (scroll_size(&head.uri), Default::default());
        call.throttle(rate, &mut head, &mut body, Some(&plain));
        let detail = || format!("{url} {plain} at {rate:e}");
        let set = ByQueryCall::read(&head.method, &head.uri).and_then(|call| call.ceiling);
        findings.require("the rate is set", set == Some(rate) || is_signed(&head.headers), detail);
        let size = scroll_size(&head.uri);
        let has_documents = size == own_size || size.is_some_and(|size| size != "0");
        findings.require("a batch is not cut to nothing", has_documents, detail);

        let changed = Input(body.pieces().concat());
        findings.reach("a body is rewritten", !changed.is_empty());
        if let Some(mut expected) = plain.object().filter(|_| !changed.is_empty()) {
            let changed = changed.object().unwrap_or_default();
            expected["source"]["size"] = changed["source"]["size"].clone();
            findings.require("only the size changes", changed == expected, detail);
        }
    });
}

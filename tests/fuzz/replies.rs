//! The cluster's replies to writes, and what clients get of them.

use bulkweir::bulk::{ErrorDetail, Item, Items, Reply, Shape, error_body, split_fast_path};
use fastrand::Rng;
use http::{HeaderMap, StatusCode};

use crate::mutate::{self, Input, is_json};
use crate::seeds::{Findings, explore, one_in, pick};
use crate::urls;

const SUCCESSES: [&str; 4] = [
    r#"{"index":{"_index":"a","_id":"1","result":"created","_shards":{"total":2},"status":201}}"#,
    r#"{"create":{"_index":"a","_id":"\"}},{","status":201,"failure_store":"used"}}"#,
    r#"{"delete":{"_index":"a","_id":"é","result":"not_found","status":404}}"#,
    r#"{"update":{"_id":"1","get":{"_source":{"a":[{"b":{}},{"index":{}}]}},"status":200}}"#,
];
const FAILURE: &str = r#"{"index":{"_index":"a","_id":null,"status":429,"error":{"type":"a",
    "reason":"b [c]","caused_by":{"type":"d","reason":null}}}}"#;
const WHOLE_REPLIES: [&str; 3] = [
    r#"{"error":{"root_cause":[{"type":"a"}],"type":"a","reason":"b [c]","caused_by":{"type":"d"}},"status":400}"#,
    r#"{"_index":"a","_id":"1","result":"not_found","_shards":{"total":2,"failed":0}}"#,
    "<html>502 Bad Gateway</html>",
];
/// Indenting may lengthen a reply by this factor, however deep it is.
const MAX_GROWTH: usize = 150;

#[test]
fn the_shortcut_agrees_with_the_full_parser_and_clients_get_json() {
    explore(20_000, |rng, findings| {
        let counts: Vec<_> = (0..rng.usize(1..4)).map(|_| rng.usize(1..3)).collect();
        let total = counts.iter().sum();
        let body = bulk_reply(rng, total);
        let shortcut = split_fast_path(&body, counts.iter().copied());
        findings.reach("the shortcut applies", shortcut.is_some());
        // The shortcut checks only the last item, so any bytes may come this way.
        for run in shortcut.iter().flat_map(|it| &it.runs) {
            Item::read_run(&body[run.clone()]).for_each(drop);
            shape(rng).0.render(&Default::default(), &body[run.clone()]);
        }
        let items = Items::read(&body, total);
        findings.reach("a reply is refused", items.is_none());
        let Some(items) = items else { return };
        findings.reach("only the full parser applies", shortcut.is_none());
        let raw: Vec<_> = items.list.iter().map(|item| item.raw).collect();
        if let Some(shortcut) = shortcut {
            let runs = shortcut.runs.iter().map(|run| Item::read_run(&body[run.clone()]));
            let agrees = runs.flatten().map(|item| item.raw).eq(raw.iter().copied())
                && shortcut.summary == items.summary;
            findings.require("the shortcut finds the same items", agrees, || body.to_string());
        }
        let (shape, filter) = shape(rng);
        let rendered = shape.render(&items.summary, raw.join(",").as_bytes());
        let detail = || format!("{filter} on {body}");
        findings.require("a bulk's reply is JSON", is_json(&rendered), detail);
        findings.require("a reply is bounded", rendered.len() <= MAX_GROWTH * body.len(), detail);
        items.list.iter().for_each(|item| check_item(findings, &shape, item));
    });
}

fn bulk_reply(rng: &mut Rng, count: usize) -> Input {
    let errors = one_in(rng, 3);
    let item = |_| if errors && rng.bool() { FAILURE } else { pick(rng, &SUCCESSES) };
    let items = (0..count).map(item).collect::<Vec<_>>().join(",");
    mutate::json(
        rng,
        &[&format!(r#"{{"took":3,"ingest_took":1,"errors":{errors},"items":[{items}]}}"#)],
    )
}

fn shape(rng: &mut Rng) -> (Shape, Input) {
    let (filter, text) = if rng.bool() { urls::filter(rng) } else { (None, Input(Vec::new())) };
    (Shape { filter, pretty: rng.bool() }, text)
}

fn check_item(findings: &mut Findings, shape: &Shape, item: &Item) {
    _ = (item.index_name(), item.has_id(b"1"));
    let detail = || format!("{:.2000}", item.raw);
    findings.reach("an item has failed", item.error.is_some());
    if let Some(error) = item.error {
        ErrorDetail::read(error).inspect(|it| _ = (it.is(&["d"]), it.after("[")));
        let body = error_body(item.status, error.get());
        findings.require("a single call's error is JSON", is_json(body.as_bytes()), detail);
    } else {
        findings.require(
            "a single call's reply is JSON",
            is_json(&shape.render_single(item)),
            detail,
        );
    }
}

#[test]
fn a_whole_reply_keeps_its_meaning_when_it_is_indented() {
    explore(10_000, |rng, findings| {
        let body = mutate::json(rng, &WHOLE_REPLIES);
        let status = pick(rng, &[StatusCode::OK, StatusCode::NOT_FOUND, StatusCode::BAD_GATEWAY]);
        let reply = Reply { status, headers: HeaderMap::new(), body: body.to_vec().into() };
        findings.reach("a document is written", reply.is_document_written());
        findings.reach("a result is read", reply.result().is_some());
        findings.reach("an error is read", reply.error().is_some());
        let pretty = Input(Shape { filter: None, pretty: true }.render_error(&body).into());
        let is_same = pretty.object() == body.object() && (is_json(&body) || *pretty == *body);
        findings.require("only spaces change", is_same, || body.to_string());
        let is_bounded = pretty.len() <= MAX_GROWTH * body.len();
        findings.require("a reply is bounded", is_bounded, || body.to_string());
    });
}

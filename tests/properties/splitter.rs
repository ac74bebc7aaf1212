//! The shortcut that cuts a reply without parsing it, against the parser that has the last word.

use bulkweir::bulk::{FastPath, Items, split_fast_path};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::json::{self, OPS};
use crate::seeds::{self, Findings, one_in, pick};

struct Reply {
    body: Vec<u8>,
    items: Vec<String>,
    /// The shortcut exists for these: no error and no returned source.
    is_plain: bool,
}

/// A document whose own structure looks like the end of one item and the start of the next.
fn source(rng: &mut Rng) -> Value {
    let decoys: Vec<_> =
        (0..rng.usize(1..=3)).map(|_| json!({pick(rng, &OPS): {"status": 200}})).collect();
    if rng.bool() { json!({"list": decoys}) } else { json::object(rng, &OPS, 3) }
}

fn reply(rng: &mut Rng, count: usize) -> Reply {
    let (returns_source, errors) = (one_in(rng, 4), one_in(rng, 10));
    let item = |position| {
        let op = if returns_source { pick(rng, &["update", "index"]) } else { pick(rng, &OPS) };
        let (index, id) = (Value::from(json::text(rng)), Value::from(json::text(rng)));
        let rest = if errors && position == 0 {
            r#""status":400,"error":{"type":"t","caused_by":{"type":"u"}}"#.to_owned()
        } else if returns_source && op == "update" {
            format!(r#""result":"updated","get":{{"_source":{}}},"status":200"#, source(rng))
        } else {
            r#""result":"created","_shards":{"total":1},"status":201"#.to_owned()
        };
        format!(r#"{{"{op}":{{"_index":{index},"_id":{id},{rest}}}}}"#)
    };
    let items: Vec<_> = (0..count).map(item).collect();
    let mut head = vec![format!(r#""took":{}"#, rng.i64(0..)), format!(r#""errors":{errors}"#)];
    head.extend(rng.bool().then(|| format!(r#""ingest_took":{}"#, rng.i64(0..))));
    rng.shuffle(&mut head);
    let body = format!(r#"{{{},"items":[{}]}}"#, head.join(","), items.join(",")).into_bytes();
    Reply { body, items, is_plain: !returns_source && !errors }
}

/// How many items each request of a batch has.
fn counts(rng: &mut Rng) -> Vec<usize> {
    (0..rng.usize(1..=3)).map(|_| rng.usize(1..=3)).collect()
}

/// Returns whether the shortcut was taken.
fn check_agreement(body: &[u8], counts: &[usize], findings: &mut Findings) -> bool {
    let Some(FastPath { summary, runs, .. }) = split_fast_path(body, counts.iter().copied()) else {
        return false;
    };
    let agrees = Items::read(body, counts.iter().sum()).is_some_and(|items| {
        let mut raw = items.list.iter().map(|item| item.raw);
        let parsed =
            counts.iter().map(|count| raw.by_ref().take(*count).collect::<Vec<_>>().join(","));
        (summary, summary.errors) == (items.summary, false)
            && runs.into_iter().map(|run| body[run].to_vec()).eq(parsed.map(String::into_bytes))
    });
    findings.require("the shortcut agrees with the parser or declines", agrees, || {
        format!("{counts:?} {}", String::from_utf8_lossy(body))
    });
    true
}

#[test]
fn a_whole_reply_is_cut_where_its_items_end() {
    seeds::explore(5_000, |rng, findings| {
        let counts = counts(rng);
        let Reply { body, items, is_plain } = reply(rng, counts.iter().sum());
        let story = || String::from_utf8_lossy(&body).into_owned();
        let parsed = Items::read(&body, items.len());
        let is_read = parsed.is_some_and(|it| it.list.iter().map(|item| item.raw).eq(&items));
        findings.require("the parser keeps each item's bytes", is_read, story);
        let is_split = check_agreement(&body, &counts, findings);
        findings.require("a plain reply takes the shortcut", is_split || !is_plain, story);
        findings.reach("the shortcut declines", !is_split);
    });
}

#[test]
fn a_miscounted_reply_is_never_accepted() {
    seeds::explore(5_000, |rng, findings| {
        let counts = counts(rng);
        let expected: usize = counts.iter().sum();
        let given = pick(rng, &[expected + 1, expected - 1, expected.saturating_sub(2)]);
        let Reply { body, .. } = reply(rng, given);
        let is_declined = Items::read(&body, expected).is_none();
        findings.require("the parser declines", is_declined, || format!("{given} for {expected}"));
        check_agreement(&body, &counts, findings);
    });
}

#[test]
fn a_cut_off_reply_is_never_accepted() {
    seeds::explore(2_000, |rng, findings| {
        let counts = counts(rng);
        let Reply { body, items, .. } = reply(rng, counts.iter().sum());
        // Wherever what is left ends as a whole reply does, and at a few other places.
        let likely = (0..body.len()).filter(|length| body[..*length].ends_with(b"]}"));
        for length in likely.chain([(); 3].map(|()| rng.usize(..body.len()))) {
            let cut = &body[..length];
            findings.reach("a cut reply ends like a whole one", cut.ends_with(b"}}]}"));
            let is_declined = Items::read(cut, items.len()).is_none();
            findings.require("the parser declines", is_declined, || format!("cut at {length}"));
            check_agreement(cut, &counts, findings);
        }
    });
}

/// The shortcut does not look inside items, so it may pass on damage there.
#[test]
fn a_damaged_reply_is_read_without_a_panic() {
    seeds::explore(5_000, |rng, findings| {
        let counts = counts(rng);
        let Reply { mut body, items, .. } = reply(rng, counts.iter().sum());
        json::damage(rng, &mut body);
        findings.reach("damage goes unnoticed", Items::read(&body, items.len()).is_some());
        let Some(FastPath { runs, .. }) = split_fast_path(&body, counts.iter().copied()) else {
            return;
        };
        let are_sound = runs.len() == counts.len()
            && runs.iter().all(|run| body.get(run.clone()).is_some())
            && runs.is_sorted_by(|first, second| first.end < second.start);
        findings.require("runs lie in the reply, in order", are_sound, || format!("{runs:?}"));
    });
}

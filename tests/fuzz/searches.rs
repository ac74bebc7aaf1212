//! The heads of search replies, and `filter_path` on any object.

use bulkweir::guards::search::head::{Head, refilter};

use crate::mutate::{self, Input, is_json};
use crate::seeds::explore;
use crate::urls;

const REPLIES: [&str; 4] = [
    r#"{"took":1,"timed_out":false,"_shards":{"total":2,"successful":2,"failed":0},"hits":{"total":{"value":0},"hits":[]}}"#,
    r#"{"_scroll_id":"a","timed_out":true,"_shards":{"total":2,"successful":1,"failed":1,"failures":[{"reason":"\"}"}]},"hits":{"total":7,"hits":[{"_id":"1"}]}}"#,
    r#"{"count":0,"_clusters":{"total":2,"successful":1},"_shards":{"total":1,"successful":1,"failed":0}}"#,
    "{\n  \"_shards\": {\n    \"total\": 1,\n    \"failed\": 0\n  },\n  \"hits\": { \"hits\": [ ] }\n}\n",
];

#[test]
fn a_head_is_read_from_any_start_and_refiltered_into_json() {
    explore(20_000, |rng, findings| {
        let reply = mutate::json(rng, &REPLIES);
        let start = if rng.bool() { &reply[..] } else { &reply[..rng.usize(..=reply.len())] };
        let head = Head::read(start);
        findings.reach("a result is partial", head.is_partial());
        findings.reach("a result is empty", head.is_empty(rng.bool()));
        let Some(end) = head.shards_end.filter(|end| *end != start.len()) else { return };
        let (Some(filter), paths) = urls::filter(rng) else { return };
        let (new_start, replaced) = refilter(start, end, &filter);
        let whole = [&new_start, &reply[replaced..]].concat();
        findings.reach("a filter leaves nothing of a head", new_start == b"{");
        findings.reach("a filter leaves part of a head", (2..end).contains(&new_start.len()));
        let stays_json = is_json(&whole) || !is_json(&reply);
        findings.require("JSON stays JSON", stays_json, || format!("{paths} on {reply}"));
    });
}

#[test]
fn a_filter_only_takes_away() {
    explore(20_000, |rng, findings| {
        let reply = mutate::json(rng, &REPLIES);
        let (filter, paths) = urls::filter(rng);
        findings.reach("a filter is refused", filter.is_none());
        let Some(filter) = filter else { return };
        let filtered = Input(filter.apply_to_object(&reply));
        if reply.object().is_none() {
            return;
        }
        findings.reach("something is kept", *filtered != *b"{}");
        let holds = filtered.object().is_some()
            && filtered.len() <= reply.len()
            && filter.apply_to_object(&filtered) == *filtered;
        findings.require("the rest is an object that a second pass leaves alone", holds, || {
            format!("{paths} on {reply}")
        });
    });
}

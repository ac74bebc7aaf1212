//! The URLs and headers of bulks, single-document calls and calls that change a target.

use bulkweir::bulk::{
    CallKind, Digest, Encoding, Harmless, Item, Route, Single, accepts_gzip, read_actions,
    read_time_value,
};
use bulkweir::targets::Change;
use http::HeaderValue;

use crate::mutate::{self, is_json};
use crate::seeds::explore;
use crate::urls;

const BULKS: [&str; 3] = ["POST /_bulk", "POST /@/_bulk", "PUT /@/_bulk/"];
const SINGLES: [&str; 5] =
    ["POST /@/_doc", "PUT /@/_doc/@", "PUT /@/_create/@", "DELETE /@/_doc/@", "POST /@/_update/@"];
const CHANGES: [&str; 7] = [
    "PUT /@",
    "DELETE /@",
    "DELETE /_data_stream/@",
    "GET /@/_refresh",
    "PUT /@/_settings",
    "POST /@/_delete_by_query",
    "PUT /_ingest/pipeline/@",
];
const SHARED: &str = "pretty pretty= human filter_path= refresh= timeout= pipeline= routing=";
const OF_SINGLES: &str = "op_type= version= version_type= if_seq_no= if_primary_term= x=";
const CREATED: &str = r#"{"create":{"_index":"logs","_id":"é /\n","status":201}}"#;

#[test]
fn a_bulk_is_sent_to_a_url_that_means_the_same() {
    let parameters = format!("{SHARED} index= _source= x=");
    explore(20_000, |rng, findings| {
        let Some((head, url)) = urls::head(rng, &BULKS, &parameters) else { return };
        _ = (Encoding::of(&head.headers), accepts_gzip(&head.headers));
        Route::passthrough(&head, Digest::default());
        for (_, value) in form_urlencoded::parse(head.uri.query().unwrap_or("").as_bytes()) {
            findings.reach("a time value is read", read_time_value(&value).is_some());
        }
        let call = CallKind::read(&head.method, &head.uri);
        findings.reach("a bulk is unusual", matches!(call, CallKind::Unusual));
        let CallKind::Bulk(endpoint, shape) = call else { return };
        findings.reach("a bulk has a filter", shape.filter.is_some());
        let again = endpoint.path_and_query.parse().map(|uri| CallKind::read(&head.method, &uri));
        let is_same = matches!(again, Ok(CallKind::Bulk(again, shape))
            if shape.is_plain() && format!("{again:?}") == format!("{endpoint:?}"));
        findings.require("the batch's URL reads as the client's", is_same, || url.to_string());
        let route = Route::new(endpoint, &head.headers, &Harmless::default());
        findings.reach("a bulk has a route", route.is_some());
        findings.reach("a bulk has no route", route.is_none());
    });
}

#[test]
fn a_single_call_becomes_at_most_one_action() {
    let parameters = format!("{SHARED} {OF_SINGLES}");
    explore(20_000, |rng, findings| {
        let Some((head, url)) = urls::head(rng, &SINGLES, &parameters) else { return };
        let Some(single) = Single::read(&head.method, &head.uri) else { return };
        let source = mutate::json(rng, &["", r#"{"a":1}"#]);
        let alone = single.as_action(&source);
        let location = single.location(&Item::read(CREATED).unwrap(), Some("\n"));
        let is_header = location.is_some_and(|it| HeaderValue::try_from(it).is_ok());
        findings.require("the location is a header value", is_header, || url.to_string());

        let Some((endpoint, _)) = single.endpoint() else { return };
        let index = endpoint.default_index.clone();
        if let Some(route) =
            Route::for_single(single.op, endpoint, &head.headers, &Harmless::default())
        {
            route.back_to_single(head.method.clone(), &head.uri.to_string());
        }
        let mut bulk = source.to_vec();
        let Some(line) = single.put_as_bulk(&head.headers, &mut bulk) else { return };
        // What the reader refuses goes alone.
        let actions = read_actions(&bulk, index.as_deref());
        findings.reach("a single call joins a bulk", actions.is_ok());
        let Ok(actions) = actions else { return };
        let is_same = matches!(&actions.list[..], [it] if it.op == alone.list[0].op)
            && (actions.has_named, &actions.targets) == (alone.has_named, &alone.targets)
            && (actions.has_unnamed || actions.list[0].identity == alone.list[0].identity)
            && is_json(&bulk[..line])
            && bulk[line..].starts_with(&source);
        findings
            .require("the action does what the call does", is_same, || format!("{url} {source}"));
    });
}

#[test]
fn a_change_concerns_the_names_that_it_lists() {
    explore(10_000, |rng, findings| {
        let Some((head, url)) = urls::head(rng, &CHANGES, SHARED) else { return };
        let Some(change) = Change::of(&head.method, head.uri.path()) else { return };
        findings.reach("a change concerns every target", change.names().is_none());
        findings.reach("a change spares a target", !change.concerns("logs"));
        let holds = change.names().into_iter().flatten().all(|name| change.concerns(&name));
        findings.require("each listed name is concerned", holds, || url.to_string());
    });
}

//! The action reader and the batch writer, against the simulated node's own parser.

use bulkweir::bulk::{
    Action, Actions, BatchWriter, Document, Effect, Gap, ID_LEN, Id, Identity, count_lines,
    read_actions,
};
use bulkweir_loadtest::message::Request;
use bulkweir_loadtest::node::{self, Flavour, read_bulk};
use bytes::Bytes;
use fastrand::Rng;
use http::Method;

use crate::json::{self, OPS};
use crate::seeds::{self, Findings, one_in, pick};

const DEFAULT_INDEX: &str = "logs";
const FLAVOURS: [Flavour; 2] = [Flavour::OpenSearch, Flavour::Elasticsearch];

const IDS: [&str; 9] = [
    r#""a""#,
    r#""\u0061""#,
    r#""12""#,
    "12",
    "1.50",
    "true",
    r#""}}\n\"""#,
    r#""null""#,
    r#""é""#,
];
const SOUND_KEYS: [&str; 12] = [
    r#""_index":"one""#,
    r#""_index" : "tw\u006f""#,
    r#""_index":null"#,
    r#""_index":"\"_id\":null""#,
    r#""routing":"r""#,
    r#""routing":7"#,
    r#""routing":null"#,
    r#""pipeline":"p""#,
    r#""op_type":"create""#,
    r#""op_type":"index""#,
    r#""retry_on_conflict":"3""#,
    r#""require_alias":false"#,
];
const DOUBTFUL_KEYS: [&str; 21] = [
    r#""version":3,"version_type":"external""#,
    r#""version":"0","version_type":"external_gte""#,
    r#""if_seq_no":0,"if_primary_term":1"#,
    r#""if_seq_no":-1,"if_primary_term":1"#,
    r#""version":3"#,
    r#""version":1e2,"version_type":"external""#,
    r#""version_type":"external""#,
    r#""version_type":"force""#,
    r#""if_seq_no":4"#,
    r#""if_primary_term":1"#,
    r#""_id":"""#,
    r#""_id":["a"]"#,
    r#""_id":null"#,
    r#""routing":"""#,
    r#""pipeline":"""#,
    r#""_type":"_doc""#,
    r#""_source":true"#,
    r#""dynamic_templates":{"_id":null}"#,
    r#""require_data_stream":true"#,
    r#""unknown":null"#,
    r#"/* "_id":1 */ "routing":"c""#,
];
const SOURCES: [&str; 5] = [r#"{"n":1}"#, "", "  ", r#"{"index":{}}"#, "{\"_id\":null}\r"];
const UPDATES: [&str; 8] = [
    r#"{"doc":{"n":1}}"#,
    r#"{"doc":{},"doc_as_upsert":true}"#,
    r#" {"doc":{},"upsert":{}}"#,
    r#"{"script":"s"}"#,
    r#"{"script":{"source":"s"},"upsert":{}}"#,
    r#"{"doc":{},"_source":true}"#,
    r#"{"doc":{},"script":"s"}"#,
    r#"{"doc":{},"if_seq_no":1,"if_primary_term":1}"#,
];

fn action_line(rng: &mut Rng, op: &str) -> String {
    let mut keys: Vec<String> =
        (0..rng.usize(..3)).map(|_| pick(rng, &SOUND_KEYS).into()).collect();
    keys.extend(one_in(rng, 6).then(|| pick(rng, &DOUBTFUL_KEYS).into()));
    let id_key = pick(rng, &[r#""_id":"#, r#""_id":"#, r#""\u005fid" : "#]);
    match rng.u8(..if matches!(op, "index" | "create") { 60 } else { 20 }) {
        0 => keys.push(format!("{id_key}\"{}\"", "é".repeat(rng.usize(256..=257)))),
        1..20 => keys.push(format!("{id_key}{}", pick(rng, &IDS))),
        20..35 => keys.push(format!("{id_key}null")),
        _ => {}
    }
    rng.shuffle(&mut keys);
    let start = pick(rng, &["", "", "", " ", "\u{feff}"]);
    let (gap, end) = (pick(rng, &["", "", " ", "\t"]), pick(rng, &["", "", "\r", " "]));
    format!("{start}{{{gap}\"{op}\"{gap}:{gap}{{{gap}{}{gap}}}}}{end}\n", keys.join(","))
}

fn body(rng: &mut Rng) -> Vec<u8> {
    let mut body = String::new();
    for _ in 0..rng.usize(1..=3) {
        let op = pick(rng, &OPS);
        let line = action_line(rng, op);
        // The reader takes a shortcut for a line that it has just seen.
        for _ in 0..pick(rng, &[1, 1, 2]) {
            body += pick(rng, &["", "", "", "\n", " \r\n"]);
            body += &line;
            match op {
                "delete" => continue,
                "update" => body += pick(rng, &UPDATES),
                _ if one_in(rng, 200) => body += &"x".repeat(rng.usize(20_000..150_000)),
                _ => body += pick(rng, &SOURCES),
            }
            body += "\n";
        }
    }
    let mut body = body.into_bytes();
    if one_in(rng, 3) {
        json::damage(rng, &mut body);
    }
    body
}

fn node_reads(body: &Bytes, flavour: Flavour) -> Option<Vec<node::Action>> {
    let request = Request::new(Method::POST, format!("/{DEFAULT_INDEX}/_bulk"), body.clone());
    read_bulk(&request, flavour).ok()
}

fn show(body: &[u8]) -> String {
    format!("{:.600}", body.escape_ascii().to_string())
}

#[test]
fn the_node_reads_what_the_reader_accepts_in_the_same_way() {
    seeds::explore(30_000, |rng, findings| {
        let body = Bytes::from(body(rng));
        let ours = read_actions(&body, Some(DEFAULT_INDEX));
        findings.reach("the reader declines", ours.is_err());
        let Ok(ours) = ours else { return };
        let is_bounded = ours.list.len() <= count_lines(&body);
        findings.require("there are no more actions than lines", is_bounded, || show(&body));
        for flavour in FLAVOURS {
            let theirs = node_reads(&body, flavour);
            findings.reach("the node refuses what the reader accepts", theirs.is_none());
            findings.reach("both accept", theirs.is_some());
            match theirs {
                Some(theirs) => compare(&body, &ours, &theirs, findings),
                None => findings.require(
                    "a body that can fail its whole batch is marked",
                    ours.may_fail_parsing || ours.returns_source,
                    || show(&body),
                ),
            }
        }
    });
}

fn compare(body: &[u8], ours: &Actions, theirs: &[node::Action], findings: &mut Findings) {
    let mut require = |rule, holds| findings.require(rule, holds, || show(body));
    let spans = theirs.iter().map(|action| action.span.clone());
    require("both frame the actions alike", ours.list.iter().map(Action::span).eq(spans));
    for (action, seen) in ours.list.iter().zip(theirs) {
        let target = &ours.targets[action.target()];
        let named = (Some(&*target.name), target.pipeline.as_deref());
        require("both see the same op", action.op.name() == seen.op.name());
        require(
            "both see the same target",
            named == (seen.index.as_deref(), seen.pipeline.as_deref()),
        );
        require("both see the same effect", action.effect == effect(seen));

        let document = Document::of(&body[action.span()]);
        let id = document.as_ref().map(|it| &*it.id);
        let is_named = matches!(action.identity, Identity::Named(_));
        require("both see the same id", id == seen.id.as_deref() && is_named == id.is_some());
        let routing =
            document.as_ref().and_then(|it| it.routing.as_deref()).filter(|it| !it.is_empty());
        require("both see the same routing", !is_named || routing == seen.routing.as_deref());
        require(
            "the flags tell of every action",
            if is_named { ours.has_named } else { ours.has_unnamed },
        );
        for (other, other_seen) in ours.list.iter().zip(theirs).filter(|_| is_named) {
            let agree = (action.identity == other.identity) == (seen.id == other_seen.id);
            require("actions share an identity when they share an id", agree);
        }
    }
}

fn effect(action: &node::Action) -> Effect {
    let update = || serde_json::from_slice::<serde_json::Value>(&action.source).unwrap_or_default();
    match action.op {
        _ if action.version.is_some() || action.if_seq_no.is_some() => Effect::Versioned,
        node::Op::Index | node::Op::Delete => Effect::Replaces,
        node::Op::Update if update()["script"].is_null() && update()["upsert"].is_null() => {
            Effect::Merges
        }
        node::Op::Create | node::Op::Update => Effect::Depends,
    }
}

/// One action of a batch: as the node read it in its own request, its bytes there, and its id.
type Part = (node::Action, Bytes, Option<Id>);

#[test]
fn a_batch_adds_ids_and_keeps_every_other_byte() {
    seeds::explore(5_000, |rng, findings| {
        let mut parts: Vec<Part> = Vec::new();
        let mut writer = BatchWriter::new(rng.usize(..1000));
        let mut announced = 0;
        for _ in 0..8 {
            let body = Bytes::from(body(rng));
            let ours = read_actions(&body, Some(DEFAULT_INDEX)).ok();
            let Some((ours, theirs)) = ours.zip(node_reads(&body, Flavour::Elasticsearch)) else {
                continue;
            };
            for (action, seen) in ours.list.iter().zip(theirs) {
                let gap = match action.identity {
                    Identity::Unnamed { gap, .. } if !one_in(rng, 5) => Some(gap),
                    _ => None,
                };
                findings.reach("an id replaces a null", gap == Some(Gap::Null));
                findings.reach("an id is the only key", gap == Some(Gap::EmptyObject));
                findings.reach("an id goes before other keys", gap == Some(Gap::BeforeOtherKeys));
                findings.reach(
                    "a large action gets an id",
                    gap.is_some() && action.span().len() > 40_000,
                );
                let id = gap.map(|_| [(); ID_LEN].map(|()| rng.alphanumeric() as u8));
                writer.push(&body, action, id.as_ref());
                announced += action.span().len() + id.map_or(0, |_| action.id_overhead());
                parts.push((seen, body.slice(action.span()), id));
            }
        }
        writer.close_piece();
        let batch =
            Bytes::from(std::iter::from_fn(|| writer.pop_piece()).collect::<Vec<_>>().concat());
        findings.require("the length is as announced", batch.len() == announced, || show(&batch));
        let merged = node_reads(&batch, Flavour::Elasticsearch).unwrap_or_default();
        findings
            .require("the node finds every action", merged.len() == parts.len(), || show(&batch));
        for (seen, part) in merged.iter().zip(&parts) {
            check_part(&batch[seen.span.clone()], seen, part, findings);
        }
    });
}

fn check_part(
    sent: &[u8],
    seen: &node::Action,
    (alone, bytes, id): &Part,
    findings: &mut Findings,
) {
    let story = || format!("{} became {}", show(bytes), show(sent));
    let id = id.as_ref().map(|id| str::from_utf8(id).unwrap());
    let expected = id.or(alone.id.as_deref());
    findings.require("the node sees the id", seen.id.as_deref() == expected, story);
    let is_kept = match id {
        None => sent == bytes,
        Some(id) => {
            let fillings = [(r#""_id":"#, ",", ""), (r#""_id":"#, "", ""), ("", "", "null")];
            fillings.iter().any(|(before, after, original)| {
                let filling = format!("{before}\"{id}\"{after}");
                memchr::memmem::find(sent, filling.as_bytes()).is_some_and(|at| {
                    [&sent[..at], original.as_bytes(), &sent[at + filling.len()..]].concat()
                        == *bytes
                })
            })
        }
    };
    findings.require("every other byte is kept", is_kept, story);
}

#[test]
fn noise_is_read_without_a_panic() {
    const TOKENS: [&[u8]; 14] = [
        b"{\"index\":",
        b"{\"delete\":",
        b"{\"update\":",
        b"{",
        b"}",
        b"}}\n",
        b"[",
        b"]",
        b"\"_id\":",
        b"null",
        b"\"",
        b"\\",
        b",",
        b"\n",
    ];
    seeds::explore(30_000, |rng, findings| {
        let mut noise = Vec::new();
        for _ in 0..rng.usize(..12) {
            match one_in(rng, 10) {
                true => noise.push(rng.u8(..)),
                false => noise.extend(pick(rng, &TOKENS)),
            }
        }
        noise.push(b'\n');
        _ = Document::of(&noise);
        let ours = read_actions(&noise, Some(DEFAULT_INDEX));
        findings.reach("noise happens to be a bulk", ours.is_ok());
        let is_bulk = || node_reads(&noise.clone().into(), Flavour::OpenSearch).is_some();
        findings.require("noise is declined", ours.is_err() || is_bulk(), || show(&noise));
    });
}

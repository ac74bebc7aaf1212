//! All that a client can observe of one run, with what may differ between runs masked. Replies
//! are masked as text, so key order, spacing and escapes are compared too.

use std::fmt;
use std::io::Read;

use flate2::read::GzDecoder;

use super::Answer;
use super::case::Expectation;
use super::fixture::Stored;
use crate::support::{Failure, Reply};

/// How a reply travels, not what it says.
const FRAMING_HEADERS: [&str; 5] =
    ["connection", "content-encoding", "content-length", "date", "transfer-encoding"];
const VARYING_NUMBERS: [&str; 3] = ["took", "ingest_took", "_seq_no"];
const UNSTORED_ID: &str = "<id of nothing>";

pub struct Outcome {
    answer: Answer,
    headers: Vec<String>,
    body: String,
    documents: Vec<String>,
}

impl Outcome {
    /// `index` is what `$I` stood for in this run.
    pub fn new(answer: Answer, stored: &Stored, index: &str) -> Self {
        let mut headers = answer.as_ref().map(headers).unwrap_or_default();
        let mut body = answer.as_ref().map(plain_body).unwrap_or_default();
        for key in VARYING_NUMBERS {
            body = mask_number(&body, key);
        }
        for uuid in strings(&body, "index_uuid") {
            body = body.replace(&uuid, "<uuid>");
        }

        // Numbering generated ids by their place in the reply ties each item to its document.
        let (kept, unstored): (Vec<_>, Vec<_>) = strings(&body, "_id")
            .into_iter()
            .chain(ids_in_reasons(&body))
            .filter(|id| is_generated(id))
            .partition(|id| stored.documents.iter().any(|held| held.id == *id));
        let alias = |id: &str| match kept.iter().position(|other| other == id) {
            Some(position) => format!("<id {position}>"),
            None if is_generated(id) => "<id>".to_owned(),
            None => id.to_owned(),
        };
        for id in &kept {
            body = body.replace(id, &alias(id));
        }
        // `Location` has the id even where a filter has taken it out of the body.
        for held in &stored.documents {
            headers.iter_mut().for_each(|line| *line = line.replace(&held.id, &alias(&held.id)));
        }
        for id in &unstored {
            body = body.replace(id, UNSTORED_ID);
        }
        let mut documents: Vec<_> = stored
            .documents
            .iter()
            .map(|held| {
                let (index, id, source) =
                    (&held.index, alias(&held.id), held.source.escape_ascii());
                let (routing, version) = (&held.routing, held.version);
                format!("{index}/{id} routing {routing:?} version {version}: {source}")
            })
            .collect();
        for text in documents.iter_mut().chain(&mut headers).chain([&mut body]) {
            *text = text.replace(index, "$I");
        }
        documents.sort();
        Self { answer, headers, body, documents }
    }

    pub fn meets(&self, expected: &Expectation) -> bool {
        match &self.answer {
            Ok(reply) => {
                let items_match = |items: &Vec<u64>| *items == reply.item_statuses();
                let is_expected = |text: &String| text.contains(&expected.text);
                Some(reply.status) == expected.status
                    && expected.items.as_ref().is_none_or(items_match)
                    && [&self.body].into_iter().chain(&self.headers).any(is_expected)
            }
            Err(Failure::NoReply) => expected.status.is_none(),
            Err(_) => false,
        }
    }

    pub fn stored_nothing(&self) -> bool {
        self.documents.is_empty()
    }

    pub fn repeats(&self, direct: &Self) -> bool {
        let (ours, theirs) = match (&self.answer, &direct.answer) {
            (Ok(ours), Ok(theirs)) => (ours, theirs),
            // OpenSearch's security plugin hangs up on a path that it cannot decode. The proxy can
            // only say that it does not know what became of the call.
            (Ok(ours), Err(Failure::NoReply)) => {
                return ours.status == 502
                    && self.body.contains("bulkweir_unknown_outcome_exception")
                    && self.documents == direct.documents;
            }
            _ => return false,
        };
        // The proxy shows no id to a client that may not write, where OpenSearch shows its own.
        let forbidden = format!(r#""_id":"{UNSTORED_ID}","status":403"#);
        let adapted =
            with_took_first(&direct.body).replace(&forbidden, r#""_id":null,"status":403"#);
        ours.status == theirs.status
            && self.headers == direct.headers
            && [&direct.body, &adapted].iter().any(|it| same_body(&self.body, it))
            && self.documents == direct.documents
    }
}

/// Equal, except that an item which failed or was dropped before the cluster gave it an id may
/// show the id that the proxy assigned.
fn same_body(proxied: &str, direct: &str) -> bool {
    let unstored = format!("\"{UNSTORED_ID}\"");
    let mut pieces = proxied.split(&unstored);
    let start = direct.strip_prefix(pieces.next().unwrap_or_default());
    let end = pieces.fold(start, |rest, piece| {
        let rest = rest?;
        let after_id =
            [&unstored, "null", "\"auto-generated\""].iter().find_map(|id| rest.strip_prefix(id));
        after_id?.strip_prefix(piece)
    });
    end == Some("")
}

/// Elasticsearch starts a bulk reply with `errors`. A reply that the proxy puts together has that
/// after the timings instead, as OpenSearch's does, since Fluent Bit depends on it.
fn with_took_first(body: &str) -> String {
    let reordered = || {
        let rest = body.strip_prefix('{')?;
        let (errors, rest) = rest.split_at(rest.find(',')?);
        let timings_end = rest[..rest.find("\"items\"").unwrap_or(rest.len())].rfind('#')? + 1;
        let (timings, rest) = rest[1..].split_at(timings_end - 1);
        let is_errors = errors.trim_start().starts_with("\"errors\"");
        is_errors.then(|| format!("{{{timings},{errors}{rest}"))
    };
    reordered().unwrap_or_else(|| body.to_owned())
}

fn headers(reply: &Reply) -> Vec<String> {
    let mut headers: Vec<_> = reply
        .headers
        .iter()
        .map(|(name, value)| (name.to_ascii_lowercase(), value))
        // The proxy echoes it whether or not this release does.
        .filter(|(name, _)| !FRAMING_HEADERS.contains(&name.as_str()) && name != "x-request-id")
        .map(|(name, value)| format!("{name}: {value}"))
        .collect();
    headers.sort();
    headers
}

fn plain_body(reply: &Reply) -> String {
    if reply.header("content-encoding") != Some("gzip") {
        return reply.text();
    }
    let mut text = String::new();
    let mut decoder = GzDecoder::new(&reply.body[..]);
    decoder.read_to_string(&mut text).expect("a gzip reply");
    text
}

/// No case uses an id of its own with this shape.
fn is_generated(id: &str) -> bool {
    let is_base64url = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    id.len() == 20 && id.bytes().all(is_base64url)
}

/// The text from each value of `key` onwards, in compact JSON, pretty JSON or YAML.
fn values<'a>(body: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    body.match_indices(key).filter_map(move |(at, _)| {
        let after_key = body[at + key.len()..].trim_start_matches(['"', ' ']);
        let value = after_key.strip_prefix(':')?.trim_start_matches(' ');
        body[..at].ends_with(['"', ' ', '\n']).then_some(value)
    })
}

fn strings(body: &str, key: &str) -> Vec<String> {
    values(body, key)
        .filter_map(|value| Some(value.strip_prefix('"')?.split_once('"')?.0.to_owned()))
        .collect()
}

/// The error of a single-document call has no `_id`, but its reason may quote one.
fn ids_in_reasons(body: &str) -> Vec<String> {
    let between = |before, after| {
        let quoted = body.split(before).skip(1);
        quoted.filter_map(move |rest: &str| Some(rest.split_once(after)?.0.to_owned()))
    };
    between("with id '", '\'').chain(between("]/[", ']')).collect()
}

fn mask_number(body: &str, key: &str) -> String {
    let mut masked = String::new();
    let mut rest = body;
    for value in values(body, key) {
        let after_number = value.trim_start_matches(|c: char| c.is_ascii_digit());
        if after_number.len() < value.len() {
            masked += &rest[..rest.len() - value.len()];
            masked.push('#');
            rest = after_number;
        }
    }
    masked + rest
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.answer {
            Ok(reply) => write!(f, "{} {:?} {:.3000}", reply.status, self.headers, self.body)?,
            Err(failure) => write!(f, "{failure}")?,
        }
        self.documents.iter().try_for_each(|document| write!(f, "\n    stored {document:.300}"))
    }
}

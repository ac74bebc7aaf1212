//! Well-behaved clients that write in the same lane as a case, and must never notice it.

use super::Answer;
use super::case::Case;
use super::fixture::Stored;
use crate::support::{Reply, Request};

/// The field that holds a neighbour's tag, in every document it writes.
pub const FIELD: &str = "neighbour";

/// These shape one client's reply or describe its body, and must not split a lane.
const OWN_PARAMETERS: [&str; 3] = ["filter_path", "pretty", "human"];
/// A bulk has these in its action lines, if at all.
const DOCUMENT_PARAMETERS: [&str; 4] = ["op_type", "version", "if_seq_no", "if_primary_term"];
const DOCUMENT_APIS: [&str; 3] = ["/_doc", "/_create", "/_update"];
const OWN_HEADERS: [&str; 4] = ["Accept-Encoding", "Content-Encoding", "Content-Length", "Expect"];

pub struct Neighbour {
    pub request: Request,
    tag: String,
    /// `None` for a single-document call.
    actions: Option<usize>,
}

impl Neighbour {
    pub fn new(case: &Case, number: usize) -> Self {
        let tag = format!("neighbour-{number}");
        let mut request = Request::bulk(format!("/{}/_bulk", case.index), "");
        let mut single = false;
        if !case.apart {
            let (path, query) = shared_target(&case.request.target);
            request.headers = case.request.headers.clone();
            request.target = match DOCUMENT_APIS.iter().find_map(|api| path.split_once(api)) {
                // Beside a single-document call, every other neighbour makes one too.
                Some((index, _)) => {
                    single = number % 2 == 1 && case.neighbour_body.is_empty();
                    format!("{index}/{}{query}", if single { "_doc" } else { "_bulk" })
                }
                None => {
                    request.method = case.request.method.clone();
                    format!("{path}{query}")
                }
            };
        }
        let body = match case.neighbour_body.as_str() {
            "" if single => "$DOC".to_owned(),
            "" => usual_body(case, &request.target),
            special => special.to_owned(),
        };
        let body = body.replace("$DOC", &format!(r#"{{"{FIELD}":"$N"}}"#));
        let request = OWN_HEADERS
            .into_iter()
            .fold(request, Request::without_header)
            .header("User-Agent", &format!("beside-{}", case.index))
            .header("X-Opaque-Id", &tag)
            .body(body.replace("$N", &tag));
        Self { request, tag, actions: (!single).then(|| body.lines().count() / 2) }
    }

    /// Every action was created, once, and the reply's items are this neighbour's own.
    pub fn check(&self, answer: &Answer, stored: &Stored) -> Result<(), String> {
        let mut written: Vec<_> = stored
            .by_neighbours
            .iter()
            .filter(|(_, tag)| *tag == self.tag)
            .map(|(id, _)| id.as_str())
            .collect();
        written.sort_unstable();

        let unharmed = answer.as_ref().is_ok_and(|reply| {
            let created = match self.actions {
                Some(actions) => created_in_bulk(reply, actions),
                None => created_alone(reply),
            };
            created.is_some_and(|ids| ids == written)
                && reply.header("X-Opaque-Id") == Some(&self.tag)
        });
        if unharmed {
            return Ok(());
        }
        let request = &self.request;
        Err(format!(
            "a neighbour sent: {request:?}\n  and got: {answer:?}\n  stored for it: {written:?}"
        ))
    }
}

/// The sorted ids, if all of `actions` were created.
fn created_in_bulk(reply: &Reply, actions: usize) -> Option<Vec<String>> {
    if reply.status != 200 || reply.item_statuses() != vec![201; actions] {
        return None;
    }
    let body = reply.json();
    let items = body["items"].as_array()?.iter();
    let mut ids: Vec<_> = items
        .filter_map(|item| Some(item.as_object()?.values().next()?["_id"].as_str()?.to_owned()))
        .collect();
    ids.sort_unstable();
    (body["errors"] == false).then_some(ids)
}

fn created_alone(reply: &Reply) -> Option<Vec<String>> {
    let location = reply.header("Location").filter(|_| reply.status == 201)?;
    let id = reply.json()["_id"].as_str()?.to_owned();
    location.contains(&id).then(|| vec![id])
}

fn usual_body(case: &Case, target: &str) -> String {
    let (only, first) = if target.starts_with("/_bulk") {
        let index = format!(r#""_index":"{}""#, case.index);
        (index.clone(), index + ",")
    } else {
        Default::default()
    };
    format!("{{\"create\":{{{first}\"_id\":\"$N\"}}}}\n$DOC\n{{\"index\":{{{only}}}}}\n$DOC\n")
}

/// The path, and what neighbours repeat of the query, with its `?`.
fn shared_target(target: &str) -> (&str, String) {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let is_own = |pair: &str| {
        OWN_PARAMETERS.iter().chain(&DOCUMENT_PARAMETERS).any(|own| pair.starts_with(own))
    };
    let shared: Vec<_> = query.split('&').filter(|pair| !is_own(pair)).collect();
    match shared.join("&").as_str() {
        "" => (path, String::new()),
        query => (path, format!("?{query}")),
    }
}

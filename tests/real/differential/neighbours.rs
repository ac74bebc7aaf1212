//! Well-behaved clients that write in the same lane as a case, and must never notice it.

use super::Answer;
use super::case::Case;
use super::fixture::Stored;
use crate::support::Request;

/// The field that holds a neighbour's tag, in every document it writes.
pub const FIELD: &str = "neighbour";

/// These shape one client's reply or describe its body, and must not split a lane.
const OWN_PARAMETERS: [&str; 3] = ["filter_path", "pretty", "human"];
const OWN_HEADERS: [&str; 4] = ["Accept-Encoding", "Content-Encoding", "Content-Length", "Expect"];

pub struct Neighbour {
    pub request: Request,
    tag: String,
    actions: usize,
}

impl Neighbour {
    pub fn new(case: &Case, number: usize) -> Self {
        let tag = format!("neighbour-{number}");
        let mut request = Request::bulk(format!("/{}/_bulk", case.index), "");
        if !case.apart {
            request.method = case.request.method.clone();
            request.target = shared_target(&case.request.target);
            request.headers = case.request.headers.clone();
        }
        let body = match case.neighbour_body.as_str() {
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
        Self { request, tag, actions: body.lines().count() / 2 }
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
            if reply.status != 200 || reply.item_statuses() != vec![201; self.actions] {
                return false;
            }
            let body = reply.json();
            let items = body["items"].as_array().into_iter().flatten();
            let mut answered: Vec<_> = items
                .filter_map(|item| item.as_object()?.values().next()?["_id"].as_str())
                .collect();
            answered.sort_unstable();
            answered == written
                && body["errors"] == false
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

fn usual_body(case: &Case, target: &str) -> String {
    let (only, first) = if target.starts_with("/_bulk") {
        let index = format!(r#""_index":"{}""#, case.index);
        (index.clone(), index + ",")
    } else {
        Default::default()
    };
    format!("{{\"create\":{{{first}\"_id\":\"$N\"}}}}\n$DOC\n{{\"index\":{{{only}}}}}\n$DOC\n")
}

fn shared_target(target: &str) -> String {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let is_own = |pair: &str| OWN_PARAMETERS.iter().any(|own| pair.starts_with(own));
    let shared: Vec<_> = query.split('&').filter(|pair| !is_own(pair)).collect();
    match shared.join("&").as_str() {
        "" => path.to_owned(),
        query => format!("{path}?{query}"),
    }
}

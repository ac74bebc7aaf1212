//! The single-document write calls. Each runs as a bulk of one action, with a reply of its own.

use bytes::Bytes;
use http::header::LOCATION;

use super::bulk::Item;
use super::failure::Failure;
use super::{Action, Op, parse};
use crate::message::{Reply, Request};

const PARAMETERS: &[&str] = &[
    "routing",
    "if_seq_no",
    "if_primary_term",
    "refresh",
    "timeout",
    "wait_for_active_shards",
    "filter_path",
    "pretty",
    "human",
    "error_trace",
    "format",
];

/// What the method and the path say.
pub(super) struct Single {
    op: Op,
    index: String,
    id: Option<String>,
}

impl Single {
    pub fn of(request: &Request) -> Option<Self> {
        let segments = request.segments();
        let [index, endpoint, id @ ..] = &segments[..] else {
            return None;
        };
        let op = match (request.method.as_str(), endpoint.as_str(), id) {
            ("POST", "_doc", []) | ("PUT" | "POST", "_create", [_]) => Op::Create,
            ("PUT" | "POST", "_doc", [_]) => Op::Index,
            ("POST", "_update", [_]) => Op::Update,
            ("DELETE", "_doc", [_]) => Op::Delete,
            _ => return None,
        };
        Some(Self { op, index: index.clone(), id: id.first().cloned() })
    }

    pub fn knows_parameter(&self, name: &str) -> bool {
        let own: &[&str] = match self.op {
            Op::Index | Op::Create => {
                &["op_type", "pipeline", "require_alias", "version", "version_type"]
            }
            Op::Update => &["retry_on_conflict", "require_alias", "_source"],
            Op::Delete => &["version", "version_type"],
        };
        PARAMETERS.contains(&name) || own.contains(&name)
    }

    /// The action, or the error that refuses the call. `body` is inflated.
    pub fn action(&self, request: &Request, body: &Bytes) -> Result<Action, Failure> {
        if body.is_empty() && matches!(self.op, Op::Index | Op::Create) {
            return Err(Failure::new(400, "parse_exception", "request body is required"));
        }
        let number = |name: &str| {
            let unreadable = |value: &str| {
                Failure::argument(format!(
                    "Failed to parse long parameter [{name}] with value [{value}]"
                ))
            };
            request
                .param(name)
                .map(|value| value.parse().map_err(|_| unreadable(&value)))
                .transpose()
        };
        let version_type = request.param("version_type");
        let mut action = Action {
            op: self.op_under(request.param("op_type").as_deref())?,
            index: Some(self.index.as_str().into()),
            id: self.id.clone(),
            routing: request.param("routing").filter(|routing| !routing.is_empty()),
            pipeline: request.param("pipeline"),
            version: number("version")?,
            version_type: parse::version_type(version_type.as_deref().unwrap_or("internal"))?,
            if_seq_no: number("if_seq_no")?,
            if_primary_term: number("if_primary_term")?,
            retry_on_conflict: number("retry_on_conflict")?.unwrap_or(0),
            require_alias: request.param("require_alias").is_some_and(|value| value != "false"),
            source: if self.op == Op::Delete { Bytes::new() } else { body.clone() },
            span: 0..body.len(),
            ..Action::default()
        };
        if action.op == Op::Update {
            parse::read_update(&mut action)?;
        }
        parse::validate(std::slice::from_ref(&action))?;
        Ok(action)
    }

    fn op_under(&self, op_type: Option<&str>) -> Result<Op, Failure> {
        let is_create_endpoint = self.op == Op::Create && self.id.is_some();
        match op_type {
            None => Ok(self.op),
            Some("create") => Ok(Op::Create),
            Some(other) if is_create_endpoint => {
                Err(Failure::argument(format!("opType must be 'create', found: [{other}]")))
            }
            Some("index") => Ok(Op::Index),
            Some(other) => Err(Failure::argument(format!(
                "opType must be 'create' or 'index', found: [{other}]"
            ))),
        }
    }
}

/// The reply for an item that has been written or has failed.
pub(super) fn reply(item: &Item) -> Reply {
    let status = match item.result.as_ref().expect("placed items are failed or written") {
        Ok(written) => written.status(),
        Err(failure) => return failure.reply(),
    };
    let mut body = vec![b'{'];
    item.render_members(&mut body);
    body.push(b'}');
    let mut reply = Reply::new(status, body);
    if status == 201 {
        let location = location(&item.action).parse().expect("form encoding gives plain ASCII");
        reply.headers.insert(LOCATION, location);
    }
    reply
}

fn location(action: &Action) -> String {
    let encoded = |text: Option<&str>| -> String {
        form_urlencoded::byte_serialize(text.unwrap_or_default().as_bytes()).collect()
    };
    let path =
        format!("/{}/_doc/{}", encoded(action.index.as_deref()), encoded(action.id.as_deref()));
    match action.routing.as_deref() {
        None => path,
        routing => format!("{path}?routing={}", encoded(routing)),
    }
}

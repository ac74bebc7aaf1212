//! Single-document writes: read as one bulk action, and answered from its item.

use std::fmt::Write;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method, Uri};
use serde_json::Value;

use super::action::{Action, Actions, Effect, Gap, Identity, Op, Target};
use super::call::{Endpoint, decode, read_bulk};
use super::render::Shape;
use super::reply::Item;

/// Parameters that mean the same on a bulk, or that the proxy applies itself.
const URL_PARAMETERS: [&str; 6] =
    ["filter_path", "human", "pretty", "refresh", "timeout", "wait_for_active_shards"];
/// More such parameters, which a delete does not accept.
const SOURCE_PARAMETERS: [&str; 4] =
    ["include_source_on_error", "pipeline", "require_alias", "require_data_stream"];
/// Parameters that a bulk has in its action lines.
const ACTION_PARAMETERS: [&str; 7] = [
    "if_primary_term",
    "if_seq_no",
    "op_type",
    "retry_on_conflict",
    "routing",
    "version",
    "version_type",
];

/// A call of `_doc`, `_create` or `_update` that writes.
#[derive(Debug)]
pub struct Single {
    pub op: Op,
    /// As the client encoded it.
    pub index: Box<str>,
    /// The parameters that go into the URL of its bulk.
    pub bulk_query: String,
    id: Option<String>,
    routing: Option<String>,
    /// The members of its action line, each followed by a comma.
    members: String,
    is_versioned: bool,
    /// Some parameter is unknown, repeated or malformed, so only the cluster can validate it.
    is_unusual: bool,
}

impl Single {
    pub fn read(method: &Method, uri: &Uri) -> Option<Self> {
        let path = uri.path().strip_suffix('/').unwrap_or(uri.path());
        let mut segments = path.strip_prefix('/')?.split('/');
        let (index, api, id) = (segments.next()?, segments.next()?, segments.next());
        let op = match (method, api, id) {
            (&Method::POST, "_doc", None) | (&Method::POST | &Method::PUT, "_create", Some(_)) => {
                Op::Create
            }
            (&Method::POST | &Method::PUT, "_doc", Some(_)) => Op::Index,
            (&Method::DELETE, "_doc", Some(_)) => Op::Delete,
            (&Method::POST, "_update", Some(_)) => Op::Update,
            _ => return None,
        };
        let is_index = decode(index).is_some_and(|it| !it.is_empty() && !it.starts_with('_'));
        if !is_index || segments.next().is_some() || id.is_some_and(may_be_api) {
            return None;
        }
        let mut single = Self {
            op,
            index: index.into(),
            bulk_query: String::new(),
            id: id.map_or(Some(None), |id| decode(id).map(Some))?,
            routing: None,
            members: String::new(),
            is_versioned: false,
            is_unusual: false,
        };
        let mut names = Vec::new();
        for pair in uri.query().unwrap_or("").split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let is_known = !names.contains(&name)
                && !pair.contains(';')
                && single.read_parameter(api, pair, name, value).is_some();
            single.is_unusual |= !is_known;
            // Only known names are kept, so that thousands of others cannot make this quadratic.
            names.extend(is_known.then_some(name));
        }
        Some(single)
    }

    fn read_parameter(&mut self, api: &str, pair: &str, name: &str, value: &str) -> Option<()> {
        let value = decode(&value.replace('+', " "))?;
        let is_count = !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_digit());
        match (name, &*value, self.op) {
            ("routing", _, _) if !value.is_empty() => self.routing = Some(value),
            ("op_type", "create", Op::Index | Op::Create) => self.op = Op::Create,
            ("op_type", "index", Op::Index | Op::Create) if api == "_doc" => self.op = Op::Index,
            ("version" | "if_seq_no" | "if_primary_term", _, _) if is_count => {
                self.is_versioned = true;
                write!(self.members, "\"{name}\":{value},").ok()?;
            }
            ("version_type", _, _) => {
                write!(self.members, "\"{name}\":{},", Value::from(value)).ok()?;
            }
            ("retry_on_conflict", _, Op::Update) if is_count => {
                write!(self.members, "\"{name}\":{value},").ok()?
            }
            _ if URL_PARAMETERS.contains(&name)
                || (SOURCE_PARAMETERS.contains(&name) && self.op != Op::Delete) =>
            {
                self.bulk_query.extend(["&", pair]);
            }
            _ => return None,
        }
        Some(())
    }

    /// For a URL that is kept. Any other parameter may be a token.
    pub fn without_unknown_parameters(path_and_query: &str) -> String {
        let (path, query) = path_and_query.split_once('?').unwrap_or((path_and_query, ""));
        let is_known = |pair: &&str| {
            let name = pair.split('=').next().unwrap_or_default();
            let known = [&URL_PARAMETERS[..], &SOURCE_PARAMETERS, &ACTION_PARAMETERS];
            !pair.contains(';') && known.iter().any(|names| names.contains(&name))
        };
        match Vec::from_iter(query.split('&').filter(is_known)).join("&") {
            query if query.is_empty() => path.into(),
            query => format!("{path}?{query}"),
        }
    }

    /// The bulk that it may join.
    pub fn endpoint(&self) -> Option<(Endpoint, Shape)> {
        read_bulk(&format!("/{}/_bulk", self.index), Some(&self.index), &self.bulk_query)
    }

    /// Makes `source` the body of a bulk that does the same, and returns the length of its action
    /// line. `None` if a bulk would behave or store differently.
    pub fn put_as_bulk(&self, headers: &HeaderMap, source: &mut Vec<u8>) -> Option<usize> {
        // Unbatched, an update also runs the index's pipelines on documents that exist.
        (self.op != Op::Update).then(|| self.put_as_bulk_without_pipelines(headers, source))?
    }

    /// The same for a target that is known to have no pipelines.
    pub fn put_as_bulk_without_pipelines(
        &self,
        headers: &HeaderMap,
        source: &mut Vec<u8>,
    ) -> Option<usize> {
        let is_json = |value: &str| value.contains("json") && !value.contains("ndjson");
        let fits = match self.op {
            Op::Delete => source.is_empty(),
            // This API stores line breaks, also one at the end.
            Op::Index | Op::Create | Op::Update => {
                headers.get(CONTENT_TYPE).is_some_and(|it| it.to_str().is_ok_and(is_json))
                    && !source.is_empty()
                    && memchr::memchr2(b'\n', b'\r', source).is_none()
            }
        };
        if !fits || self.is_unusual {
            return None;
        }
        let mut line = Vec::with_capacity(96);
        for part in ["{\"", self.op.name(), "\":{", &self.members] {
            line.extend_from_slice(part.as_bytes());
        }
        for (key, value) in [("\"_id\":", &self.id), ("\"routing\":", &self.routing)] {
            if let Some(value) = value {
                line.extend_from_slice(key.as_bytes());
                serde_json::to_writer(&mut line, value).ok()?;
                line.push(b',');
            }
        }
        line.pop_if(|last| *last == b',');
        line.extend_from_slice(b"}}\n");
        source.reserve_exact(line.len() + 1);
        source.extend((self.op != Op::Delete).then_some(b'\n'));
        source.splice(..0, line.iter().copied());
        Some(line.len())
    }

    /// The action of an unbatched call with `body`, for retry decisions and ordering.
    pub fn as_action(&self, body: &[u8]) -> Actions {
        let effect = match self.op {
            _ if self.is_versioned => Effect::Versioned,
            _ if self.is_unusual => Effect::Depends,
            Op::Index | Op::Delete => Effect::Replaces,
            // Each run of this API's update also runs the index's pipelines.
            Op::Create | Op::Update => Effect::Depends,
        };
        let unnamed = Identity::Unnamed { at: 0, gap: Gap::EmptyObject };
        let identity = self.id.as_deref().map_or(unnamed, Identity::named);
        let action =
            Action { start: 0, end: body.len() as u32, target: 0, op: self.op, effect, identity };
        let name = decode(&self.index).unwrap_or_default().into();
        Actions::of_one(action, Target { name, pipeline: None })
    }

    /// The `Location` header of a document that was created.
    pub fn location(&self, item: &Item, alias_routing: Option<&str>) -> Option<String> {
        let (index, id) = (item.index_name()?, item.id_text().filter(|id| !id.is_empty())?);
        let mut parts = vec![("/", &*index), ("/_doc/", &id)];
        parts.extend(
            self.routing.as_deref().or(alias_routing).map(|routing| ("?routing=", routing)),
        );
        let mut location = String::with_capacity(64);
        for (before, text) in parts {
            location.push_str(before);
            location.extend(form_urlencoded::byte_serialize(text.as_bytes()));
        }
        Some(location)
    }
}

/// On Elasticsearch 7, `/index/_doc/_search` and its like are other APIs, with `_doc` as a type.
fn may_be_api(id: &str) -> bool {
    let is_word = |rest: &str| rest.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    id.is_empty() || id.strip_prefix('_').is_some_and(is_word)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn as_bulk(call: &str, source: &str) -> Option<String> {
        let (method, uri) = call.split_once(' ').unwrap();
        let single = Single::read(&method.parse().unwrap(), &uri.parse().unwrap()).unwrap();
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, "application/json".parse().unwrap())]);
        let mut body = Vec::from(source);
        single.put_as_bulk(&headers, &mut body)?;
        let url = single.endpoint()?.0.path_and_query;
        Some(format!("{url} {}", String::from_utf8(body).unwrap()))
    }

    #[test]
    fn a_call_becomes_the_action_that_does_the_same() {
        for (call, source, bulk) in [
            ("POST /a/_doc/", "{}", "/a/_bulk {\"create\":{}}\n{}\n"),
            (
                "PUT /a/_doc/x+%22%0A?op_type=create&pipeline=p&routing=r+1&pretty",
                "{}",
                "/a/_bulk?pipeline=p {\"create\":{\"_id\":\"x+\\\"\\n\",\"routing\":\"r 1\"}}\n{}\n",
            ),
            (
                "DELETE /a/_doc/1?if_seq_no=3&if_primary_term=1",
                "",
                "/a/_bulk {\"delete\":{\"if_seq_no\":3,\"if_primary_term\":1,\"_id\":\"1\"}}\n",
            ),
        ] {
            assert_eq!(as_bulk(call, source).as_deref(), Some(bulk));
        }
    }

    #[test]
    fn a_call_that_a_bulk_would_treat_differently_has_no_action() {
        for (call, source) in [
            ("POST /a/_update/1", "{\"doc\":{}}"),
            ("POST /a/_doc", "{\n}"),
            ("POST /a/_doc", "{}\r"),
            ("POST /a/_doc", ""),
            ("POST /a/_doc?routing=a&routing=b", "{}"),
            ("POST /a/_doc?version=1,%22x%22:1", "{}"),
            ("PUT /a/_create/1?op_type=index", "{}"),
            ("DELETE /a/_doc/1?pipeline=p", ""),
            ("DELETE /a/_doc/1", "{}"),
        ] {
            assert_eq!(as_bulk(call, source), None, "{call} {source}");
        }
    }

    #[test]
    fn other_apis_are_not_read_as_writes() {
        for path in
            ["/a/_doc/_search", "/a/_doc/1/_update", "/_all/_doc", "/a/_doc//", "/a/_update"]
        {
            assert!(Single::read(&Method::POST, &path.parse().unwrap()).is_none(), "{path}");
        }
    }
}

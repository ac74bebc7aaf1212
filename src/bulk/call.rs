//! Reads the URL of a `_bulk` call: what the cluster must see, and what the proxy applies itself.

use std::borrow::Cow;
use std::time::Duration;

use http::{Method, Uri};
use percent_encoding::percent_decode_str;

use super::filter::Filter;
use super::render::Shape;
use super::time_value::read_time_value;

/// Parameters that the cluster acts on, and that treat every action of a batch alike.
const SHARED_PARAMETERS: [&str; 16] = [
    "_source",
    "_source_excludes",
    "_source_includes",
    "batch_size",
    "error_trace",
    "include_source_on_error",
    "index",
    "list_executed_pipelines",
    "pipeline",
    "refresh",
    "require_alias",
    "require_data_stream",
    "routing",
    "timeout",
    "type",
    "wait_for_active_shards",
];

#[derive(Debug)]
pub enum CallKind {
    /// Not a bulk request.
    Other,
    /// A bulk request with a parameter that the proxy does not understand.
    Unusual,
    Bulk(Endpoint, Shape),
}

/// Where a batch is sent. Parameters stay in the URL, so action lines need no rewriting.
#[derive(Debug, Default)]
pub struct Endpoint {
    /// As the client encoded it, with parameters sorted and local ones removed.
    pub path_and_query: String,
    pub default_index: Option<String>,
    pub pipeline: Option<Box<str>>,
    pub routing: Option<Box<str>>,
    /// `refresh=wait_for`, which may never return.
    pub waits_for_refresh: bool,
    /// Any `refresh` but `false`. Some servers bound their wait for it by `timeout`.
    pub refreshes: bool,
    pub returns_source: bool,
    /// How long the client lets the cluster wait for shards. Zero if the value is not understood.
    pub timeout: Option<Duration>,
}

impl CallKind {
    pub fn read(method: &Method, uri: &Uri) -> Self {
        let path = uri.path().strip_suffix('/').unwrap_or(uri.path());
        let Some(prefix) = path.strip_suffix("/_bulk") else { return Self::Other };
        let index = prefix.strip_prefix('/');
        // `/index/_doc/_bulk` is a bulk on Elasticsearch 7 but one document on OpenSearch.
        let is_bulk_path = index.is_none_or(|name| !name.is_empty() && !name.contains('/'));
        if !is_bulk_path || !matches!(*method, Method::POST | Method::PUT) {
            return Self::Other;
        }
        read_bulk(path, index, uri.query().unwrap_or(""))
            .map_or(Self::Unusual, |(endpoint, shape)| Self::Bulk(endpoint, shape))
    }
}

impl Endpoint {
    /// The URL with this `timeout` in place of any that the client gave.
    pub fn with_timeout(&self, timeout: Duration) -> String {
        let (path, query) =
            self.path_and_query.split_once('?').unwrap_or((&self.path_and_query, ""));
        let others = query.split('&').filter(|it| !it.is_empty() && !it.starts_with("timeout="));
        let others: String = others.flat_map(|pair| [pair, "&"]).collect();
        format!("{path}?{others}timeout={}ms", timeout.as_millis())
    }

    /// For a passthrough call, even if the rest of its URL is not understood.
    pub(super) fn passthrough(path_and_query: &str) -> Self {
        let query = path_and_query.split_once('?').map_or("", |(_, query)| query);
        let pairs = || form_urlencoded::parse(query.as_bytes());
        Self {
            path_and_query: path_and_query.into(),
            waits_for_refresh: pairs().any(|pair| pair == ("refresh".into(), "wait_for".into())),
            timeout: (pairs().filter(|(name, _)| name == "timeout"))
                .map(|(_, value)| read_time_value(&value).unwrap_or_default())
                .max(),
            ..Self::default()
        }
    }
}

pub(super) fn read_bulk(path: &str, index: Option<&str>, query: &str) -> Option<(Endpoint, Shape)> {
    let mut endpoint = Endpoint::default();
    let mut shape = Shape::default();
    let mut names = Vec::new();
    let mut shared = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        // Servers differ on repeated names, and on whether `;` separates parameters.
        if names.contains(&name) || pair.contains(';') {
            return None;
        }
        names.push(name);
        let value = decode(&value.replace('+', " "))?;
        match name {
            "filter_path" => shape.filter = Filter::parse(&value).ok()?,
            "pretty" => shape.pretty = read_flag(&value)?,
            "human" => _ = read_flag(&value)?,
            _ if SHARED_PARAMETERS.contains(&name) => shared.push(pair),
            _ => return None,
        }
        match name {
            "index" => endpoint.default_index = Some(value),
            "pipeline" => endpoint.pipeline = Some(value.into()),
            "routing" => endpoint.routing = Some(value.into()),
            "refresh" => {
                (endpoint.refreshes, endpoint.waits_for_refresh) =
                    (value != "false", value == "wait_for")
            }
            "timeout" => endpoint.timeout = Some(read_time_value(&value).unwrap_or_default()),
            _ if name.starts_with("_source") => endpoint.returns_source |= value != "false",
            _ => {}
        }
    }
    if let Some(index) = index {
        endpoint.default_index = Some(decode(index)?);
    }
    shared.sort_unstable();
    endpoint.path_and_query =
        if shared.is_empty() { path.into() } else { format!("{path}?{}", shared.join("&")) };
    Some((endpoint, shape))
}

/// `None` for a stray `%` or bytes that are not UTF-8, which are left to the cluster.
pub(super) fn decode(text: &str) -> Option<String> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let decoded = percent_decode_str(text).decode_utf8().ok().map(Cow::into_owned);
    decoded.filter(|_| text.split('%').skip(1).all(is_escape))
}

fn read_flag(value: &str) -> Option<bool> {
    match value {
        "" | "true" => Some(true),
        "false" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(uri: &str) -> CallKind {
        CallKind::read(&Method::POST, &uri.parse().unwrap())
    }

    #[test]
    fn local_parameters_are_removed_and_the_rest_sorted() {
        let CallKind::Bulk(endpoint, shape) =
            read("/%3Ca+b%2Fd%3E/_bulk/?timeout=1s&pretty&filter_path=took&pipeline=p%201")
        else {
            panic!("not read as a bulk");
        };
        assert_eq!(endpoint.path_and_query, "/%3Ca+b%2Fd%3E/_bulk?pipeline=p%201&timeout=1s");
        assert_eq!(endpoint.default_index.as_deref(), Some("<a+b/d>"));
        assert_eq!(endpoint.pipeline.as_deref(), Some("p 1"));
        assert!(shape.pretty && shape.filter.is_some());
    }

    #[test]
    fn doubtful_calls_are_left_to_the_cluster() {
        for query in ["x=1", "pretty=x", "format=yaml", "routing=a&routing=b", "filter_path=%"] {
            assert!(matches!(read(&format!("/_bulk?{query}")), CallKind::Unusual), "{query}");
        }
        for path in ["/x/_doc/_bulk", "/_bulk/stream", "//_bulk", "/x_bulk"] {
            assert!(matches!(read(path), CallKind::Other), "{path}");
        }
    }
}

//! Reads a by-query call, and rewrites it to run at a given rate.

use std::collections::BTreeMap;

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::request::Parts;
use http::{Method, Uri};
use serde_json::value::{RawValue, to_raw_value};

use crate::bulk::is_signed;
use crate::guards::query::{ALL, decode, parameter, segments, set_parameter};
use crate::message::Body;
use crate::metadata::TaskKind;

const DEFAULT_BATCH: u64 = 1000;

/// Values keep their bytes, so that no number in a query or a script changes.
type Object<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Clone, Debug)]
pub struct ByQueryCall {
    pub kind: TaskKind,
    /// The indices that it writes to, separated by commas.
    pub indices: Box<str>,
    /// With `wait_for_completion=false`: the reply is a task id, and the task runs on.
    pub is_detached: bool,
    /// The rate that the client asked for. The guard never raises it.
    pub ceiling: Option<f64>,
}

impl ByQueryCall {
    pub fn read(method: &Method, uri: &Uri) -> Option<Self> {
        if method != Method::POST {
            return None;
        }
        let (kind, indices) = match segments(uri)[..] {
            ["_reindex"] => (TaskKind::Reindex, ALL),
            [indices, "_update_by_query"] => (TaskKind::UpdateByQuery, indices),
            [indices, "_delete_by_query"] => (TaskKind::DeleteByQuery, indices),
            _ => return None,
        };
        let rate = parameter(uri, "requests_per_second").and_then(|rate| rate.parse().ok());
        Some(Self {
            kind,
            indices: decode(indices),
            is_detached: parameter(uri, "wait_for_completion").is_some_and(|it| it == "false"),
            ceiling: rate.filter(|rate: &f64| *rate > 0.0 && rate.is_finite()),
        })
    }

    /// A reindex names its target in the body.
    pub fn read_body(&mut self, body: &[u8]) {
        let target = || {
            let body: Object = serde_json::from_slice(body).ok()?;
            let dest: Object = serde_json::from_str(body.get("dest")?.get()).ok()?;
            serde_json::from_str(dest.get("index")?.get()).ok()
        };
        if let Some(index) = (self.kind == TaskKind::Reindex).then(target).flatten() {
            self.indices = index;
        }
    }

    /// The cluster pauses only between batches, so a batch is cut to a second's worth.
    pub fn throttle(&self, rate: f64, head: &mut Parts, body: &mut Body, plain: Option<&[u8]>) {
        if is_signed(&head.headers) {
            return;
        }
        let number = |uri: &Uri, name| parameter(uri, name).and_then(|it| it.parse::<u64>().ok());
        let slices = number(&head.uri, "slices").unwrap_or(1).max(1);
        let batch = ((rate / slices as f64).ceil() as u64).max(1);
        set_parameter(&mut head.uri, "requests_per_second", &rate.to_string());
        if self.kind != TaskKind::Reindex {
            if batch < number(&head.uri, "scroll_size").unwrap_or(DEFAULT_BATCH) {
                set_parameter(&mut head.uri, "scroll_size", &batch.to_string());
            }
        } else if let Some(changed) = plain.and_then(|plain| with_source_size(plain, batch)) {
            *body = changed.into();
            for name in [CONTENT_LENGTH, CONTENT_ENCODING, TRANSFER_ENCODING] {
                head.headers.remove(name);
            }
        }
    }
}

fn with_source_size(body: &[u8], batch: u64) -> Option<Vec<u8>> {
    let mut body: Object = serde_json::from_slice(body).ok()?;
    let mut source: Object = serde_json::from_str(body.get("source")?.get()).ok()?;
    let own = source.get("size").map_or(Some(DEFAULT_BATCH), |size| size.get().parse().ok())?;
    let size = to_raw_value(&batch.min(own)).ok()?;
    source.insert("size".into(), &size);
    let source = to_raw_value(&source).ok()?;
    body.insert("source".into(), &source);
    serde_json::to_vec(&body).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_rate_still_leaves_a_document_in_a_batch() {
        let request = http::Request::post("/a/_update_by_query?slices=7").body(()).unwrap();
        let (mut head, ()) = request.into_parts();
        let call = ByQueryCall::read(&head.method, &head.uri).unwrap();
        call.throttle(5e-324, &mut head, &mut Body::default(), None);
        assert_eq!(parameter(&head.uri, "scroll_size").as_deref(), Some("1"));
    }
}

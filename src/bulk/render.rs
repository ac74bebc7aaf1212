//! Writes one client's reply, and the items and errors that the proxy has to word itself.

use std::borrow::Cow;

use serde_json::Value;

use super::action::Op;
use super::filter::Filter;
use super::pretty::prettify;
use super::reply::Item;
use super::scan::members;
use super::summary::Summary;

/// How one client wants its reply.
#[derive(Debug, Default)]
pub struct Shape {
    pub filter: Option<Filter>,
    pub pretty: bool,
}

impl Shape {
    pub fn is_plain(&self) -> bool {
        self.filter.is_none() && !self.pretty
    }

    pub fn render(&self, summary: &Summary, items: &[u8]) -> Vec<u8> {
        let json = match &self.filter {
            None => summary.around(items),
            Some(filter) => {
                let mut fields = Vec::with_capacity(96);
                summary.write_fields(&mut fields);
                fields.push(b'}');
                filter.apply(&fields, items)
            }
        };
        if self.pretty { prettify(&json) } else { json }
    }

    /// The reply of a single-document API is its item, less the op and the status.
    pub fn render_single(&self, item: &Item) -> Vec<u8> {
        let object = members(item.raw.as_bytes()).next().map_or(&b"{}"[..], |(_, it, _)| it);
        let mut json = without_status(object);
        if let Some(filter) = &self.filter {
            json = filter.apply_to_object(&json);
        }
        if self.pretty { prettify(&json) } else { json }
    }

    /// The servers indent a whole-request error on demand, but never filter it.
    pub fn render_error<'a>(&self, body: &'a [u8]) -> Cow<'a, [u8]> {
        let is_json = || serde_json::from_slice::<serde::de::IgnoredAny>(body).is_ok();
        if self.pretty && is_json() { prettify(body).into() } else { body.into() }
    }
}

/// A copy of an item's object, less its own `status`. Those of failed shards inside it stay.
fn without_status(object: &[u8]) -> Vec<u8> {
    let mut json = Vec::with_capacity(object.len());
    json.push(b'{');
    for (key, value, _) in members(object).filter(|(key, ..)| *key != b"status") {
        for part in [b"\"", key, b"\":", value, b","] {
            json.extend_from_slice(part);
        }
    }
    json.pop_if(|last| *last == b',');
    json.push(b'}');
    json
}

/// An error in the servers' shape. `caused_by` is JSON.
pub fn error_object(kind: &str, reason: &str, caused_by: Option<&str>) -> String {
    let (kind, reason) = (Value::from(kind), Value::from(reason));
    match caused_by {
        Some(cause) => format!(r#"{{"type":{kind},"reason":{reason},"caused_by":{cause}}}"#),
        None => format!(r#"{{"type":{kind},"reason":{reason}}}"#),
    }
}

/// The body of a whole-request failure around `error`, which may be any JSON value.
pub fn error_body(status: u16, error: &str) -> String {
    let fields = error.trim_start().strip_prefix('{').unwrap_or(error);
    if members(error.as_bytes()).next().is_none() || error.contains("\"root_cause\":") {
        return format!(r#"{{"error":{error},"status":{status}}}"#);
    }
    format!(r#"{{"error":{{"root_cause":[{error}],{fields},"status":{status}}}"#)
}

pub fn failed_item(op: Op, index: &str, id: Option<&str>, status: u16, error: &str) -> String {
    let (op, index, id) = (op.name(), Value::from(index), Value::from(id));
    format!(r#"{{"{op}":{{"_index":{index},"_id":{id},"status":{status},"error":{error}}}}}"#)
}

/// A success for a `create` whose repeat met its own first attempt. The cluster did not say
/// which sequence number or how many copies that attempt got, so neither does this.
pub fn created_item(op: Op, index: &str, id: &str) -> String {
    let (op, index, id) = (op.name(), Value::from(index), Value::from(id));
    format!(
        r#"{{"{op}":{{"_index":{index},"_id":{id},"_version":1,"result":"created","status":201}}}}"#
    )
}

/// A success for an action that is in the spool. Its numbers are those that the cluster uses for
/// "none", so that no client can take them for a version to compare with. `index` is JSON.
pub fn write_spooled_item(out: &mut Vec<u8>, op: Op, index: &str, id: &str) {
    const NUMBERS: &str = r#","_version":-1,"_seq_no":-2,"_primary_term":0,"_shards":{"total":0,"successful":0,"failed":0},"#;
    let result = match op {
        Op::Index | Op::Create => r#""result":"created","status":201}}"#,
        Op::Update => r#""result":"updated","status":200}}"#,
        Op::Delete => r#""result":"deleted","status":200}}"#,
    };
    for part in ["{\"", op.name(), r#"":{"_index":"#, index, r#","_id":"#] {
        out.extend_from_slice(part.as_bytes());
    }
    _ = serde_json::to_writer(&mut *out, id);
    [NUMBERS, result].iter().for_each(|part| out.extend_from_slice(part.as_bytes()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_single_reply_loses_only_its_own_status() {
        for raw in [
            r#"{"index":{"_shards":{"a":1,"status":"b"},"status": 201}}"#,
            r#"{"index":{"status":201,"_shards":{"a":1,"status":"b"}}}"#,
        ] {
            let reply = Shape::default().render_single(&Item::read(raw).unwrap());
            assert_eq!(reply, br#"{"_shards":{"a":1,"status":"b"}}"#, "{raw}");
        }
    }

    #[test]
    fn an_error_without_fields_is_passed_on_as_it_is() {
        for error in [r#""failed""#, "{}", "7"] {
            assert_eq!(error_body(400, error), format!(r#"{{"error":{error},"status":400}}"#));
        }
    }
}

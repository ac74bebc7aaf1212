//! An answer as a client reads it: from its bytes, with none of the proxy's code.

use bulkweir::bulk::Shape;
use bulkweir::request::Response;
use bulkweir_loadtest::message::Reply;
use serde_json::Value;

use crate::driver::Answer;

pub const UNKNOWN: &str = "bulkweir_unknown_outcome_exception";
pub const SUPERSEDED: &str = "bulkweir_superseded_exception";
pub const TOO_LARGE: &str = "bulkweir_too_large_exception";

#[derive(Debug, PartialEq)]
pub enum Told {
    Items {
        errors: Option<bool>,
        items: Vec<Item>,
    },
    /// The cluster's own error for the whole request.
    Relayed {
        status: u16,
        error: String,
    },
    /// The proxy gave up, and says that nothing was written.
    Refused,
    /// The proxy says that a part may have been written, and to send it all again.
    Incomplete,
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub op: String,
    pub id: Option<String>,
    pub status: u16,
    pub result: Option<String>,
    /// Its `type`.
    pub error: Option<String>,
    pub reason: Option<String>,
}

/// What an answer says became of one action.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Claim {
    Stored,
    /// By a pipeline.
    Dropped,
    NotApplied,
    Unknown,
}

impl Told {
    pub fn read(answer: &Answer) -> Self {
        match answer.response.clone() {
            _ if answer.response.closes_connection(&answer.finished.payload) => Self::Unknown,
            Response::Items { summary, items, .. } => {
                Self::items(&Reply::new(200, Shape::default().render(&summary, &items)).json())
            }
            Response::Relayed(reply) => {
                let json = Reply::new(200, reply.body.clone()).json();
                match reply.status.as_u16() {
                    200 => Self::items(&json),
                    status => {
                        let error = json["error"]["type"].as_str().unwrap_or_default().into();
                        Self::Relayed { status, error }
                    }
                }
            }
            Response::Refused(failure) => match Reply::new(200, failure.error.to_string()).json() {
                error if error["type"] == UNKNOWN => Self::Incomplete,
                _ => Self::Refused,
            },
            Response::Unknown(_) => Self::Unknown,
        }
    }

    pub fn items(json: &Value) -> Self {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let item = |(op, fields): (&String, &Value)| Item {
            op: op.clone(),
            id: text(&fields["_id"]),
            status: fields["status"].as_u64().unwrap_or(0) as u16,
            result: text(&fields["result"]),
            error: text(&fields["error"]["type"]),
            reason: text(&fields["error"]["reason"]),
        };
        let entries = json["items"].as_array().into_iter().flatten();
        let items = entries.filter_map(Value::as_object).flatten().map(item).collect();
        Self::Items { errors: json["errors"].as_bool(), items }
    }

    pub fn item(&self, position: usize) -> Option<&Item> {
        match self {
            Self::Items { items, .. } => items.get(position),
            _ => None,
        }
    }

    pub fn status(&self, position: usize) -> u16 {
        match self {
            Self::Items { .. } => self.item(position).map_or(500, |item| item.status),
            Self::Relayed { status, .. } => *status,
            Self::Refused | Self::Incomplete => 429,
            Self::Unknown => 500,
        }
    }

    pub fn error(&self, position: usize) -> Option<&str> {
        match self {
            Self::Items { .. } => self.item(position)?.error.as_deref(),
            Self::Relayed { error, .. } => Some(error),
            Self::Refused => None,
            Self::Incomplete | Self::Unknown => Some(UNKNOWN),
        }
    }

    /// The answer to an opaque request is the cluster's own, in which any 5xx or whole 429
    /// leaves doubt.
    /// Everywhere else the proxy has to say so.
    pub fn claim(&self, position: usize, is_passthrough: bool) -> Claim {
        if let Some(item) = self.item(position).filter(|item| item.error.is_none()) {
            let is_dropped = item.result.as_deref() == Some("noop") && item.op != "update";
            if is_dropped { Claim::Dropped } else { Claim::Stored }
        } else if self.error(position) == Some(UNKNOWN)
            // Shard indexing pressure rejects a request of which a part may have been written.
            || (is_passthrough && (self.status(position) >= 500 || matches!(self, Self::Relayed { status: 429, .. })))
        {
            Claim::Unknown
        } else {
            Claim::NotApplied
        }
    }
}

//! A write request and its response, as the server and the engine both see them. Pure.
#![deny(clippy::disallowed_methods)]

mod payload;
mod record;
mod response;

pub use self::payload::{
    AssignedId, FirstSend, Kind, Original, Payload, Presence, Steered, UNREAD_TARGET, hash,
};
pub use self::record::{Note, NotedId, Record};
pub use self::response::{Delivery, Response, record_item};

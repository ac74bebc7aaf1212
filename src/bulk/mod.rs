//! The `_bulk` wire format: read actions, write batches, split and shape replies. Pure.
#![deny(clippy::disallowed_methods)]

mod action;
mod call;
mod call_error;
mod deflate;
mod digest;
mod failure;
mod filter;
mod headers;
mod inflate;
mod metadata;
mod pretty;
mod read;
mod render;
mod reply;
mod reply_buffer;
mod route;
mod scan;
mod single;
mod summary;
mod throttle;
mod time_value;
mod write;

pub use self::action::{Action, Actions, Effect, Gap, ID_LEN, Id, Identity, Op, Target};
pub use self::call::{CallKind, Endpoint};
pub use self::call_error::CallError;
pub use self::deflate::{WORTH_GZIP_BYTES, accepts_gzip, gzip, gzip_tightly};
pub use self::digest::Digest;
pub use self::failure::{Failure, UNKNOWN_OUTCOME};
pub use self::filter::Filter;
pub use self::headers::{Harmless, is_credential, is_signed, remove_hop_by_hop};
pub use self::inflate::{
    Encoding, InflateError, Inflated, Inflater, has_zlib_header, inflate_start,
};
pub use self::metadata::{Document, routing_of};
pub use self::pretty::on_one_line;
pub use self::read::{Unreadable, count_lines, first_target, read_actions};
pub use self::render::{
    Shape, created_item, error_body, error_object, failed_item, write_spooled_item,
};
pub use self::reply::{ErrorDetail, FastPath, Item, Items, Reply, split_fast_path};
pub use self::reply_buffer::{ReplyBuffer, ReplyTooLarge, abridge_items};
pub use self::route::Route;
pub use self::scan::members;
pub use self::single::Single;
pub use self::summary::Summary;
pub use self::throttle::is_throttled;
pub use self::time_value::read_time_value;
pub use self::write::BatchWriter;

//! The `_bulk` wire format: read actions, write batches, split and shape replies. Pure.
#![deny(clippy::disallowed_methods)]

mod action;
mod call;
mod deflate;
mod digest;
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
mod time_value;
mod write;

pub use action::{Action, Actions, Effect, Gap, Identity, Op, Target};
pub use call::{CallKind, Endpoint};
pub use deflate::{WORTH_GZIP_BYTES, accepts_gzip, gzip, gzip_tightly};
pub use digest::Digest;
pub use filter::Filter;
pub use headers::{Harmless, is_credential, is_signed, remove_hop_by_hop};
pub use inflate::{Encoding, InflateError, Inflated, Inflater, inflate_start};
pub use metadata::Document;
pub use read::{Unreadable, count_lines, first_target, read_actions};
pub use render::{Shape, Summary, error_body, error_object, write_created, write_failed};
pub use reply::{ErrorDetail, FastPath, Item, Items, Reply, split_fast_path};
pub use reply_buffer::{ReplyBuffer, ReplyTooLarge};
pub use route::Route;
pub use scan::members;
pub use single::Single;
pub use time_value::read_time_value;
pub use write::{BatchWriter, ID_LEN, Id};

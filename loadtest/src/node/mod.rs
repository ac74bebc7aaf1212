//! A simulated Elasticsearch or OpenSearch node.
//!
//! [`Model`] holds all behaviour and has no socket, task or clock, so it runs in virtual time.
//! [`Node`] serves one over HTTP in real time, and several nodes can share it as a cluster.

mod action;
mod api;
mod bulk;
mod catalog;
mod discard;
pub(crate) mod failure;
mod faults;
mod index;
mod journal;
mod lookups;
mod member;
mod model;
mod monitor;
pub(crate) mod parse;
mod pool;
mod primaries;
pub mod routing;
mod search;
mod security;
mod settings;
pub(crate) mod shape;
mod shell;
mod single;
mod templates;
mod write;

pub use action::{Action, Op, VersionType};
pub use faults::{
    BulkView, Fault, IndexState, ItemFault, MAPPING_ERROR_MARK, PIPELINE_DROP_MARK,
    PIPELINE_FAIL_MARK,
};
pub use index::Document;
pub use journal::Write;
pub use member::Condition;
pub use model::{Model, RequestId, Stats};
pub use parse::read_bulk;
pub use security::Role;
pub use settings::{Flavour, Keep, Settings};
pub use shell::Node;
pub use write::COUNTER_SCRIPT;

/// The `cluster_name` by which reports recognise simulated figures.
pub const CLUSTER_NAME: &str = "bulkweir-simulated";

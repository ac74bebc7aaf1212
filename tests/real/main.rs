//! Tests against a real OpenSearch. Run them with `tests/real/run`; see `docs/testing.md`.

#[path = "../support/mod.rs"]
mod support;

mod chaos;
mod cluster;
mod differential;
mod pressure;
mod restart;
mod steering;
mod targets;
mod writer;

//! Tests against a real cluster. Run them with `tests/real/run`; see `docs/testing.md`.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod answers;
mod chaos;
mod clients;
mod cluster;
mod dashboard;
mod differential;
mod guards;
mod isolation;
mod limits;
mod needs;
mod nodes;
mod once;
mod pressure;
mod restart;
mod roles;
mod steering;
mod targets;
mod tunnel;
mod writer;

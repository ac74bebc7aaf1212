//! The built binary against the simulated node. These tests need no server.

#[path = "../support/mod.rs"]
mod support;

mod bodies;
mod rig;

mod admin;
mod alone;
mod catalog;
mod duplicates;
mod fidelity;
mod forwarding;
mod holding;
mod idle;
mod ids;
mod logs;
mod memory;
mod merging;
mod neighbours;
mod nodes;
mod order;
mod overload;
mod poison;
mod refusals;
mod resends;
mod samples;
mod settings;
mod shares;
mod shippers;
mod shutdown;
mod steering;
mod tls;

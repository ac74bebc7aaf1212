//! The built binary against the simulated node. These tests need no server.

#[path = "../support/mod.rs"]
mod support;

mod bodies;
mod canned;
mod certificates;
mod rig;
mod three;

mod accounts;
mod admin;
mod alone;
mod catalog;
mod check;
mod credentials;
mod dead_shards;
mod diagnosis;
mod discovery;
mod dropin;
mod duplicates;
mod ejection;
mod evidence;
mod fidelity;
mod forwarding;
mod holding;
mod idle;
mod ids;
mod isolation;
mod leaving;
mod limits;
mod logs;
mod manual;
mod memory;
mod merging;
mod monitoring;
mod neighbours;
mod nodes;
mod order;
mod overload;
mod poison;
mod refusals;
mod reload;
mod resends;
mod samples;
mod searches;
mod settings;
mod shares;
mod shippers;
mod shutdown;
mod silence;
mod singles;
mod steering;
mod tenants;
mod tls;

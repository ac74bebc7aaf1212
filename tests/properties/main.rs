//! Properties of the wire format and of the spool's files, on seeded random input.

mod disk;
mod json;
mod reader;
#[path = "../simulation/seeds.rs"]
mod seeds;
mod shape;
mod splitter;
mod spool;

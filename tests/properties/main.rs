//! Properties of the wire format, on seeded random input.

mod json;
mod reader;
#[path = "../simulation/seeds.rs"]
mod seeds;
mod shape;
mod splitter;

//! Mutation fuzzing of every parser that reads what a client or the cluster sent.
//!
//! A release build aborts on a panic, so any panic here is an outage. Run it as a debug build,
//! where an overflow panics too.

mod actions;
mod by_query;
mod calls;
mod inflating;
mod lookups;
mod mutate;
mod replies;
mod searches;
#[path = "../simulation/seeds.rs"]
mod seeds;
mod urls;

//! What every black-box test needs: the built binary, and a client that sends exactly what it is
//! told to.

// Each test target compiles its own copy and uses only a part of it.
#![allow(dead_code, unused_imports)]

mod client;
mod gateway;
mod message;
mod proxy;

pub use client::{Connection, Failure};
pub use gateway::Gateway;
pub use message::{Reply, Request, ndjson};
pub use proxy::{LogReader, Proxy, Serve};

use std::time::{Duration, Instant};

/// Only turns a hang into a failure. It is far above any honest wait, so that a slow machine
/// cannot fail a test.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `reached` holds, for tests that must wait on a state and not on the clock.
pub async fn eventually(what: &str, mut reached: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !reached().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

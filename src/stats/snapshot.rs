//! A copy of the engine's state, for the admin port.

use std::time::{Duration, Instant};

use crate::engine::Counters;

/// The engine's state at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub counters: Counters,
    pub limit: usize,
    pub batch_bytes: usize,
    pub last_adjustment: AdjustReason,
    pub last_rejection: Option<Instant>,
    pub batches_in_flight: usize,
    /// Includes those that are kept, after their answer, only for the order of their documents.
    pub open_requests: usize,
    pub waiting_requests: usize,
    pub oldest_wait: Duration,
    pub lanes: usize,
    pub ordered_documents: usize,
    pub remembered_ids: usize,
}

/// What an unanswered request is waiting for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Wait {
    Cap,
    Queue,
    Cluster,
}

/// Why the limiter last moved.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum AdjustReason {
    Start,
    GoodputRose,
    GoodputFlat,
    QueueFull,
    MemoryPressure,
    TooLarge,
    Starving,
}

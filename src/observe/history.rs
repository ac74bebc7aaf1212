//! The last two minutes, for the dashboard's plots.

use std::collections::VecDeque;

use serde::Serialize;

use crate::stats::{Count, Counts, Snapshot};

const SAMPLES: usize = 120;

/// One sample a second, the oldest first.
#[derive(Clone, Default, Serialize)]
pub struct History {
    goodput: VecDeque<f32>,
    offered: VecDeque<f32>,
    limit: VecDeque<f32>,
    proxy_seconds: VecDeque<f32>,
    cluster_seconds: VecDeque<f32>,
    oldest_wait_seconds: VecDeque<f32>,
}

impl History {
    /// `answered` is the number of requests per second that the times in `rates` are about.
    pub fn push(&mut self, rates: &Counts, answered: f64, snapshot: &Snapshot) {
        let mean = |count| if answered > 0.0 { rates[count] / answered } else { 0.0 };
        for (series, value) in [
            (&mut self.goodput, rates.goodput().round()),
            (&mut self.offered, rates[Count::Offered].round()),
            (&mut self.limit, snapshot.limit as f64),
            (&mut self.proxy_seconds, mean(Count::ProxySeconds)),
            (&mut self.cluster_seconds, mean(Count::ClusterSeconds)),
            (&mut self.oldest_wait_seconds, snapshot.oldest_wait().as_secs_f64()),
        ] {
            series.push_back(value as f32);
            series.drain(..series.len().saturating_sub(SAMPLES));
        }
    }
}

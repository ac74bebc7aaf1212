//! Polls the nodes' queues, and estimates the share of writes that bypasses the proxy.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::status::{ClusterStatus, Polling};
use crate::metadata::{Api, Miss, NodeLoad, monitor};
use crate::transport::{RETRY_FORBIDDEN, Transport};

/// The estimate is taken over this many polls, since the two counts are never read at one instant.
const WINDOW: usize = 6;
/// Of fewer writes, a share says little.
const FEWEST_WRITES: f64 = 20.0;

/// One of the cluster's statistics. A refusal is logged once, and seldom tried again.
#[derive(Default)]
struct Source {
    forbidden_at: Option<Instant>,
}

impl Source {
    async fn read<T>(&mut self, call: impl Future<Output = Result<T, Miss>>) -> Result<T, Polling> {
        if self.forbidden_at.is_some_and(|at| at.elapsed() < RETRY_FORBIDDEN) {
            return Err(Polling::Forbidden);
        }
        match call.await {
            Ok(value) => {
                self.forbidden_at = None;
                Ok(value)
            }
            Err(Miss::Denied(cause)) => {
                if self.forbidden_at.replace(Instant::now()).is_none() {
                    tracing::info!("not polled: {cause}{}", monitor::remedy(&cause));
                }
                Err(Polling::Forbidden)
            }
            Err(Miss::NoAnswer | Miss::Unreachable) => Err(Polling::Failing),
        }
    }
}

#[derive(Default)]
struct Bypass {
    /// The cluster's count of writes, and the proxy's.
    last: Option<(u64, u64)>,
    gains: VecDeque<(u64, u64)>,
}

impl Bypass {
    fn share(&mut self, now: (u64, u64)) -> Option<f64> {
        // The cluster's count falls when an index is deleted or a shard restarts.
        if let Some(last) = self.last.replace(now).filter(|last| last.0 <= now.0) {
            self.gains.push_back((now.0 - last.0, now.1 - last.1));
            self.gains.drain(..self.gains.len().saturating_sub(WINDOW));
        }
        let (all, ours) = self
            .gains
            .iter()
            .fold((0.0, 0.0), |sum, it| (sum.0 + it.0 as f64, sum.1 + it.1 as f64));
        (all >= FEWEST_WRITES).then(|| (1.0 - ours / all).max(0.0))
    }
}

fn newly_rejected(before: &[NodeLoad], now: &[NodeLoad]) -> u64 {
    let rejected =
        |node: &NodeLoad| node.pools().map(|(_, pool)| pool.rejected).fold(0, u64::saturating_add);
    let gain = |node: &NodeLoad| {
        let before = before.iter().find(|it| it.name == node.name)?;
        rejected(node).checked_sub(rejected(before))
    };
    now.iter().filter_map(gain).fold(0, u64::saturating_add)
}

/// Keeps `status` up to date. `written` gives the writes through the proxy that changed an index.
pub(super) async fn poll(
    upstream: Arc<Transport>,
    interval: Duration,
    written: impl Fn() -> u64,
    status: Arc<Mutex<ClusterStatus>>,
) {
    let (mut queues, mut writes, mut bypass) =
        (Source::default(), Source::default(), Bypass::default());
    loop {
        let nodes = queues.read(monitor::node_loads(Api::new(&upstream, None))).await;
        let mut bypass_share = None;
        if nodes.is_ok()
            && let Ok(all) = writes.read(monitor::writes_so_far(Api::new(&upstream, None))).await
        {
            bypass_share = bypass.share((all, written()));
        }
        let polling = nodes.as_ref().map_or_else(|polling| *polling, |_| Polling::On);
        let nodes = nodes.unwrap_or_default();
        let newly_rejected = newly_rejected(&status.lock().nodes, &nodes);
        *status.lock() = ClusterStatus { polling, bypass_share, nodes, newly_rejected };
        tokio::time::sleep(interval).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::monitor::Pool;

    #[test]
    fn rejections_stop_at_the_largest_number() {
        let nodes = |rejected| {
            let pool = Pool { rejected, ..Pool::default() };
            ["a", "b"].map(|name| NodeLoad {
                name: name.into(),
                write: pool,
                write_coordination: None,
                search: pool,
            })
        };
        assert_eq!(newly_rejected(&nodes(0), &nodes(u64::MAX)), u64::MAX);
    }
}

//! The spool: writes that are answered from the disk, and delivered through the engine later.
//!
//! `write` takes a request to the disk, and `deliver` takes a queue from there to the cluster. `round`
//! decides what is sent together, and `tracker` what becomes a dead letter. The files are in `store`.

mod answers;
mod barrier;
mod deliver;
mod logins;
mod owner;
mod queue;
mod records;
mod room;
mod round;
mod salvage;
mod send;
mod state;
mod status;
mod tracker;
mod write;
mod writer;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout_at};
use tracing::{info, warn};

pub use self::queue::Wait;
pub use self::salvage::salvage;
pub use self::state::{Opened, Spool};
pub use self::status::SpoolStatus;
use crate::config::Settings;
use crate::ingest::Ingest;
use crate::offload::run_blocking;

const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
const DRAIN_INTERVAL: Duration = Duration::from_millis(20);

impl Spool {
    /// Begins to deliver what an earlier process has left, whatever the rules say now.
    pub fn start(opened: Opened, settings: &Settings, ingest: Arc<Ingest>) -> Arc<Self> {
        let spool = Arc::new(Self::new(opened, settings, ingest));
        if let actions @ 1.. = spool.status(&[]).actions {
            info!(actions, "the spool has actions to deliver");
        }
        for queue in spool.all_queues() {
            tokio::spawn(deliver::run(spool.clone(), queue));
        }
        let measured = spool.clone();
        tokio::spawn(async move {
            loop {
                sleep(MEASURE_INTERVAL).await;
                measured.measure_letters().await;
            }
        });
        spool
    }

    /// Delivers what it can by `deadline`, and returns how many actions are left.
    pub async fn drain(&self, deadline: Instant) -> u64 {
        let (queues, was_in_use) = (self.all_queues(), self.is_in_use());
        let deliver = async {
            // No client comes any more that could bring credentials.
            while queues.iter().any(|it| it.has_backlog() && !it.waits_for_credentials()) {
                sleep(DRAIN_INTERVAL).await;
            }
        };
        _ = timeout_at(deadline.into(), deliver).await;
        run_blocking(move || queues.iter().for_each(|it| _ = it.log.clear())).await;
        let actions = self.status(&[]).actions;
        match actions {
            0 if was_in_use => info!("the spool is empty"),
            0 => {}
            _ => warn!(
                actions,
                "actions are left in the spool: start again with the same `data_dir` to deliver them"
            ),
        }
        actions
    }
}

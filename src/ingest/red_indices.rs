//! Follows the indices that have a shard without a primary, for as long as they are written to.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::bulk::Route;
use crate::engine::IdAssigner;
use crate::metadata::{Api, Miss, layout, routing};
use crate::transport::Transport;

/// Up to half as much again, by chance. Under the time for which a shard counts as dead without a new sign.
const POLL_INTERVAL: Duration = Duration::from_secs(3);
const IDLE_LIFETIME: Duration = Duration::from_secs(60);
/// The most that a reply waits for the routing table. Its other items wait with it.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// After so many credentials have been refused, no others are tried. Each refusal is audited.
const MAX_DENIALS: usize = 16;

/// One task's view of one red index.
struct Watch {
    last_written: Mutex<Instant>,
    /// That of the latest batch for the index. Its credentials make the next look-up.
    route: Mutex<Arc<Route>>,
    /// A reply needs to know since when the shards have been dead.
    is_needed: Notify,
    /// When the latest look-up that asked for that was begun.
    timed_at: watch::Sender<Option<Instant>>,
}

pub(super) struct RedIndices {
    watches: Mutex<HashMap<Box<str>, Arc<Watch>>>,
    upstream: Arc<Transport>,
    /// Keeps what is found.
    ids: Arc<IdAssigner>,
}

impl RedIndices {
    pub fn new(upstream: Arc<Transport>, ids: Arc<IdAssigner>) -> Arc<Self> {
        Arc::new(Self { watches: Mutex::default(), upstream, ids })
    }

    pub fn note_written(&self, now: Instant, index: &str, route: &Arc<Route>) {
        if let Some(watch) = self.watches.lock().get(index) {
            *watch.last_written.lock() = now;
            *watch.route.lock() = route.clone();
        }
    }

    /// Finds out since when the shards of `index` have been dead, for a batch that went by `route`.
    pub async fn look_up(self: &Arc<Self>, index: &str, route: &Arc<Route>) {
        let now = Instant::now();
        let start = || {
            let watch = Arc::new(Watch {
                last_written: now.into(),
                route: route.clone().into(),
                is_needed: Notify::new(),
                timed_at: watch::Sender::new(None),
            });
            tokio::spawn(self.clone().follow(index.into(), watch.clone()));
            watch
        };
        let watch = self.watches.lock().entry(index.into()).or_insert_with(start).clone();
        *watch.route.lock() = route.clone();
        watch.is_needed.notify_one();
        let mut timed_at = watch.timed_at.subscribe();
        _ = timeout(MAX_WAIT, timed_at.wait_for(|at| *at >= Some(now))).await;
    }

    async fn follow(self: Arc<Self>, index: Box<str>, watch: Arc<Watch>) {
        let (mut denied, mut accepted) = (HashSet::default(), None);
        while watch.last_written.lock().elapsed() < IDLE_LIFETIME {
            let needs_times = timeout(
                POLL_INTERVAL.mul_f64(1.0 + fastrand::f64() / 2.0),
                watch.is_needed.notified(),
            )
            .await
            .is_ok();
            let began = Instant::now();
            let route = watch.route.lock().clone();
            let credentials = route.credential_headers();
            let api = Api::new(&self.upstream, Some(&credentials));
            let is_denied = denied.contains(&route.credentials)
                || (denied.len() >= MAX_DENIALS && accepted != Some(route.credentials));
            let has_map = self.ids.dead_shards(began).index(&index).map(|red| red.map.is_some());
            if let Some(has_map) = has_map.filter(|_| !is_denied) {
                let map = async {
                    if has_map || !needs_times { None } else { layout(api, &index).await }
                };
                match tokio::join!(routing::dead_shards(api, &index, needs_times), map) {
                    (Ok(shards), map) => {
                        accepted = Some(route.credentials);
                        let now = Instant::now();
                        self.ids
                            .update_dead_shards(|it| it.note_routing(now, &index, &shards, map));
                    }
                    (Err(Miss::Denied(_)), _) => _ = denied.insert(route.credentials),
                    (Err(_), _) => {}
                }
            }
            if needs_times {
                watch.timed_at.send_replace(Some(began));
            }
        }
        self.watches.lock().remove(&index);
    }
}

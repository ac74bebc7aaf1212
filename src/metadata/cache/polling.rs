//! Reads the cluster state's version: once to check each reader, and regularly while there are writes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::readers::Access;
use super::state::{Caller, MetadataCache};
use crate::metadata::api::{Api, Miss, STATE};
use crate::metadata::version::{Reading, VERSION, Version};
use crate::targets::UnprotectedReason;

/// Up to a third as much again, by chance. A change is acted on at the second poll after it.
const POLL_INTERVAL: Duration = Duration::from_millis(1500);
const POLL_TIMEOUT: Duration = Duration::from_secs(5);
/// Polling stops after so long without a write.
pub const IDLE: Duration = Duration::from_secs(60);

impl MetadataCache {
    /// Checks a reader, and goes on to poll if nobody does. Dropping `done` wakes the writes that wait.
    pub(super) async fn check(self: Arc<Self>, caller: Caller, done: watch::Sender<()>) {
        let (reading, access) = self.read_version(&caller).await;
        {
            let (now, mut state) = (Instant::now(), self.state.lock());
            state.readers.note_access(now, caller.reader, access);
            let is_stranger = access == Some(Access::Rejected) && !self.transport.has_own_login();
            if state.version.is_running() || is_stranger {
                return;
            }
            state.version.start(now, reading);
        }
        drop(done);
        self.poll(caller).await;
    }

    async fn poll(&self, mut caller: Caller) {
        let (mut written, mut caller_wrote) = (Instant::now(), Instant::now());
        loop {
            sleep(POLL_INTERVAL.mul_f64(1.0 + fastrand::f64() / 3.0)).await;
            let (reads_version, may_ask) = {
                let (now, state) = (Instant::now(), &mut *self.state.lock());
                if let Some(writer) = state.latest_writer.take() {
                    written = now;
                    // Credentials that can read the version are kept while they may still be in use.
                    let mut reads = |it: &Caller| state.readers.get(it.reader).reads_version();
                    if reads(&writer) || !reads(&caller) || now >= caller_wrote + IDLE {
                        caller = writer;
                        caller_wrote = now;
                    }
                } else if now >= written + IDLE {
                    return state.version.stop();
                }
                let reader = state.readers.get(caller.reader);
                (reader.reads_version(), reader.may_ask_version(now))
            };
            let reading = match (may_ask, reads_version) {
                (true, _) => {
                    let (reading, access) = self.read_version(&caller).await;
                    self.state.lock().readers.note_access(Instant::now(), caller.reader, access);
                    reading
                }
                (false, true) => Reading::NoAnswer,
                (false, false) => Reading::Hidden,
            };
            let (now, state) = (Instant::now(), &mut *self.state.lock());
            state.version.handle_reading(now, reading, state.entries.used_within(now, IDLE));
        }
    }

    async fn read_version(&self, caller: &Caller) -> (Reading, Option<Access>) {
        let credentials = caller.route.credential_headers();
        let api = Api::new(&self.transport, Some(&credentials));
        let path = format!("{VERSION}?{}", api.local());
        match timeout(POLL_TIMEOUT, api.find::<Version>(http::Method::GET, &path, STATE)).await {
            Ok(Ok(Ok(version))) => (Reading::Version(version), Some(Access::ReadsVersion)),
            Ok(Err(Miss::Denied(UnprotectedReason::Unauthenticated))) => {
                (Reading::NoAnswer, Some(Access::Rejected))
            }
            Ok(Ok(Err(_)) | Err(Miss::Denied(_))) => (Reading::Hidden, Some(Access::Accepted)),
            Ok(Err(_)) | Err(_) => (Reading::NoAnswer, None),
        }
    }
}

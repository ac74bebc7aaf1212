//! The thread that appends to the logs. What has arrived during one sync shares the next (group commit).

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::oneshot;

use super::queue::Queue;
use super::room::Room;
use crate::memory::MemoryPermit;
use crate::store::spool::Frame;

/// The part of a request that is for one queue.
pub struct Append {
    pub queue: Arc<Queue>,
    pub frames: Vec<Frame>,
    /// The hashes of the ids that its client knows.
    pub documents: Vec<u64>,
    pub time: Duration,
    /// Why it is not durable, once it has been tried.
    pub failure: Option<Arc<io::Error>>,
}

/// The appends of one request.
pub struct Job {
    pub appends: Vec<Append>,
    /// They last as long as the frames do, even if the client leaves.
    pub _reservations: (Room, MemoryPermit),
}

pub struct Writer(mpsc::Sender<(Job, oneshot::Sender<Job>)>);

impl Writer {
    /// The thread ends with the writer.
    pub fn start() -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel();
        std::thread::Builder::new().name("spool".into()).spawn(move || {
            while let Ok(first) = jobs.recv() {
                write(std::iter::once(first).chain(jobs.try_iter()).collect());
            }
        })?;
        Ok(Self(sender))
    }

    /// Gives the job back with only the appends that have failed. It goes on if the future is dropped.
    pub async fn append(&self, job: Job) -> Option<Job> {
        let (done, result) = oneshot::channel();
        self.0.send((job, done)).ok()?;
        result.await.ok()
    }
}

fn write(mut jobs: Vec<(Job, oneshot::Sender<Job>)>) {
    let mut by_queue: BTreeMap<_, Vec<&mut Append>> = BTreeMap::new();
    for append in jobs.iter_mut().flat_map(|(job, _)| &mut job.appends) {
        by_queue.entry(append.queue.log.key).or_default().push(append);
    }
    for mut appends in by_queue.into_values() {
        let queue = appends[0].queue.clone();
        let failure =
            queue.log.append(appends.iter_mut().flat_map(|it| &mut it.frames)).err().map(Arc::new);
        for append in appends {
            // Even after a failure, some of its frames may be in the log.
            if failure.is_none() || queue.has_backlog() {
                queue.note_appended(&append.documents, append.time);
            }
            append.failure = failure.clone();
        }
    }
    for (mut job, done) in jobs {
        job.appends.retain(|it| it.failure.is_some());
        _ = done.send(job);
    }
}

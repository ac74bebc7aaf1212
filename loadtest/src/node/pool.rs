//! The write thread pool and its queue.

use std::collections::VecDeque;
use std::time::Duration;

use super::bulk::Share;
use super::{RequestId, Settings};

pub(super) enum Task {
    Foreign,
    Share { request: RequestId, share: Share, bytes: usize },
}

#[derive(Default)]
pub(super) struct Pool {
    queue: VecDeque<Task>,
    foreign: usize,
    busy: usize,
    /// Entries that found the queue full.
    pub rejected: u64,
}

impl Pool {
    pub fn busy(&self) -> usize {
        self.busy
    }

    /// Entries that have no thread to go to.
    pub fn waiting(&self, settings: &Settings) -> usize {
        self.queue.len().saturating_sub(settings.write_threads.saturating_sub(self.busy))
    }

    pub fn has_room(&self, settings: &Settings) -> bool {
        self.queue.len()
            < settings.queue_size.saturating_add(settings.write_threads.saturating_sub(self.busy))
    }

    pub fn push(&mut self, task: Task) {
        self.queue.push_back(task);
    }

    /// Foreign work is topped up only when ours arrives, so that an idle model has no timers.
    pub fn top_up_foreign(&mut self, settings: &Settings) {
        while self.foreign < settings.foreign_queue && self.has_room(settings) {
            self.foreign += 1;
            self.queue.push_back(Task::Foreign);
        }
    }

    /// Gives the next entry to a free thread, and says how long it will take.
    pub fn start(
        &mut self,
        settings: &Settings,
        rng: &mut fastrand::Rng,
    ) -> Option<(Task, Duration)> {
        if self.busy >= settings.write_threads {
            return None;
        }
        let task = self.queue.pop_front()?;
        self.busy += 1;
        let cost = match &task {
            Task::Foreign => {
                self.foreign -= 1;
                settings.foreign_cost
            }
            Task::Share { share, bytes, .. } => {
                settings.shard_cost
                    + settings.document_cost * share.positions.len() as u32
                    + settings.byte_cost * *bytes as u32
            }
        };
        let factor = 1.0 + settings.jitter * (2.0 * rng.f64() - 1.0);
        Some((task, cost.mul_f64(factor.max(0.0))))
    }

    pub fn finish(&mut self) {
        self.busy -= 1;
    }
}

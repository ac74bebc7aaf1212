//! Turns queues that cannot be delivered into dead letters, while no proxy runs.

use std::path::Path;

use super::round::{Round, RoundReader};
use super::state::since_unix;
use super::tracker::Tracker;
use crate::bulk::Failure;
use crate::config::Rules;
use crate::store::spool::{Content, DataDirectory, Envelope, Volume};
use crate::store::{DeadLetters, DirectoryError};

const ROUND_BYTES: usize = 8 << 20;
const UNDELIVERED: &str = "bulkweir_undelivered_exception";
const REASON: &str = "it was taken out of the spool before the cluster had confirmed it";

/// Takes each queue whose first record `is_wanted`. Returns how many letters that has made.
pub fn salvage(
    path: &Path,
    is_wanted: impl Fn(&Envelope) -> bool,
) -> Result<usize, DirectoryError> {
    let (volume, logs) = Volume::open(Box::new(DataDirectory::open(path)?), u64::MAX)?;
    let (letters, failure) = (DeadLetters::at(path), Failure::own(503, UNDELIVERED, REASON, None));
    let (rules, mut count) = (&Rules::default(), 0);
    for log in logs {
        let mut first = None;
        log.read(|entry| {
            let Content::Record(record, _) = entry.content else { return true };
            first = Some(record.envelope);
            false
        })?;
        let Some(Envelope { target, .. }) = first.filter(&is_wanted) else { continue };
        let tracker = Tracker::new(log.key, log.backlog());
        let reader = RoundReader {
            history: &tracker.history,
            rules,
            authorization: None,
            max_cost: ROUND_BYTES,
            part_bytes: ROUND_BYTES,
        };
        while !log.backlog().is_empty() {
            let mut round = Round::default();
            log.read(|entry| reader.add(&mut round, entry))?;
            for step in tracker.give_up(round, &failure, &target, since_unix()) {
                let append = || letters.append(&step.letters);
                append()
                    .or_else(|cause| if volume.spend_reserve() { append() } else { Err(cause) })?;
                step.cursor.into_iter().try_for_each(|it| log.commit(it))?;
                count += step.letters.len();
            }
        }
        log.clear()?;
    }
    Ok(count)
}

//! Turns queues that cannot be delivered into dead letters, while no proxy runs.

use std::path::Path;

use super::round::{Round, Terms, Tracker};
use super::state::since_unix;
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
    let (_, logs) = Volume::open(Box::new(DataDirectory::open(path)?), u64::MAX)?;
    let (letters, failure, mut count) =
        (DeadLetters::at(path), Failure::own(503, UNDELIVERED, REASON, None), 0);
    let terms = Terms {
        rules: &Rules::default(),
        authorization: None,
        max_cost: ROUND_BYTES,
        now: since_unix(),
    };
    for log in logs {
        let mut is_taken = false;
        log.read(|entry| {
            let Content::Record(record, _) = entry.content else { return true };
            is_taken = is_wanted(&record.envelope);
            false
        })?;
        let tracker = Tracker::new(log.key, log.backlog());
        while is_taken && !log.backlog().is_empty() {
            let mut round = Round::default();
            log.read(|entry| tracker.fill(&mut round, &terms, entry))?;
            let outcome = tracker.give_up(round, &failure);
            letters.append(&outcome.letters)?;
            outcome.cursor.into_iter().try_for_each(|it| log.commit(it))?;
            count += outcome.letters.len();
        }
        log.clear()?;
    }
    Ok(count)
}

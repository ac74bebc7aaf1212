//! The spool's log on a simulated disk: what was acknowledged is read until it has been committed,
//! in order, and never after.

use std::collections::BTreeSet;
use std::time::Duration;

use bulkweir::bulk::Digest;
use bulkweir::store::spool::{Content, Envelope, Frame, Log, Marks, Position, QueueKey, Volume};
use fastrand::Rng;

use crate::disk::SimulatedDisk;
use crate::seeds::{explore, one_in, pick};

const SEGMENT_BYTES: u64 = 3000;

fn open(disk: &SimulatedDisk) -> Log {
    let (volume, mut logs) = Volume::open(Box::new(disk.clone()), SEGMENT_BYTES).unwrap();
    logs.pop().unwrap_or_else(|| {
        Log::new(volume, QueueKey { owner: Digest::default(), target: Digest::default() })
    })
}

/// A record that says which it is.
fn frame(rng: &mut Rng, serial: u64) -> Frame {
    let (client, target, url) = (serial.to_string().into(), "t".into(), "/_bulk".into());
    let envelope = Envelope { client, user: None, target, url, headers: Vec::new() };
    let source = vec![b'x'; rng.usize(1..600)];
    Frame::new(Duration::ZERO, &envelope, &vec![(Marks::default(), &source[..]); rng.usize(1..4)])
}

/// Each entry's serial, or `None` for damage, and its end.
fn read(log: &Log) -> Vec<(Option<u64>, Position)> {
    let mut entries = Vec::new();
    log.read(|entry| {
        let serial = match entry.content {
            Content::Record(record, _) => Some(record.envelope.client.parse().unwrap()),
            Content::Damaged(_) => None,
        };
        entries.push((serial, entry.end));
        true
    })
    .unwrap();
    entries
}

#[test]
fn power_loss_a_full_disk_and_failed_syncs_lose_nothing_acknowledged() {
    explore(2000, |rng, findings| {
        let disk = SimulatedDisk::new(rng.fork());
        let (mut next, mut owed, mut committed) = (0, BTreeSet::new(), None);
        let mut offered = None;
        for _ in 0..8 {
            let log = open(&disk);
            disk.state().changes_left = Some(rng.usize(..80));
            disk.state().failure_odds = pick(rng, &[None, Some(30), Some(6)]);
            loop {
                let entries = read(&log);
                let serials: Vec<_> = entries.iter().filter_map(|(serial, _)| *serial).collect();
                let detail = || format!("read {serials:?}, owed {owed:?}, committed {committed:?}");
                findings.require(
                    "nothing is lost",
                    owed.iter().all(|it| serials.contains(it)),
                    detail,
                );
                findings.require(
                    "each comes once, in order",
                    serials.is_sorted_by(|a, b| a < b),
                    detail,
                );
                findings.require(
                    "nothing comes back",
                    serials.iter().all(|it| Some(*it) > committed),
                    detail,
                );
                findings.require(
                    "the backlog is what is read",
                    entries.is_empty() == log.backlog().is_empty(),
                    detail,
                );
                // A commit that was cut off counts from when it is seen to have happened.
                if serials.iter().all(|it| Some(*it) > offered) {
                    committed = committed.max(offered);
                }
                findings.reach("a torn record is skipped", serials.len() < entries.len());
                findings.reach("an unacknowledged record is found", serials.len() > owed.len());
                if disk.state().changes_left == Some(0) {
                    break;
                }
                if entries.is_empty() && one_in(rng, 2) {
                    findings.reach("the files are removed", log.clear().is_ok());
                } else if entries.is_empty() || !one_in(rng, 3) {
                    let serials = next..next + rng.u64(1..4);
                    let mut frames: Vec<_> = serials.clone().map(|it| frame(rng, it)).collect();
                    next = serials.end;
                    owed.extend(log.append(&mut frames).map(|_| serials).into_iter().flatten());
                } else {
                    let delivered = &entries[..rng.usize(1..=entries.len())];
                    let last = delivered.iter().filter_map(|(serial, _)| *serial).max();
                    offered = last.filter(|it| owed.contains(it));
                    owed.retain(|it| Some(*it) > last);
                    if log.commit(delivered[delivered.len() - 1].1).is_ok() {
                        committed = committed.max(last);
                    }
                }
            }
            let state = &mut *disk.state();
            (state.changes_left, state.failure_odds) = (None, None);
            // Otherwise only the process is killed.
            if !one_in(rng, 3) {
                state.lose_power();
            }
            findings.reach("a sync fails", state.failed_syncs > 0);
            findings.reach("a write fails", state.failed_writes > 0);
        }
    });
}

#[test]
fn a_damaged_byte_is_reported_and_costs_only_its_record() {
    explore(2000, |rng, findings| {
        let disk = SimulatedDisk::new(rng.fork());
        let (mut log, count) = (open(&disk), rng.u64(1..12));
        (0..count).for_each(|serial| _ = log.append([&mut frame(rng, serial)]).unwrap());
        let (entries, victim) = (read(&log), rng.usize(..count as usize));
        let end = entries[victim].1;
        let before = entries[..victim].last().filter(|(_, it)| it.segment == end.segment);
        let start = before.map_or(0, |(_, it)| it.offset);
        let at = start + if rng.bool() { rng.u64(..36) } else { rng.u64(..end.offset - start) };
        {
            let state = &mut *disk.state();
            let (_, inode) = state
                .names
                .iter()
                .find(|(name, _)| name.ends_with(&format!("-{}", end.segment)))
                .unwrap();
            state.inodes[*inode].cached[at as usize] ^= rng.u8(1..);
        }
        if rng.bool() {
            log = open(&disk);
        }
        log.append([&mut frame(rng, count)]).unwrap();
        let found: Vec<_> = read(&log).into_iter().map(|(serial, _)| serial).collect();
        let expected: Vec<_> = (0..=count).map(|it| (it != victim as u64).then_some(it)).collect();
        findings.require("the others are read", found == expected, || format!("{found:?}"));
        findings.reach("a header is hit", at - start < 36);
    });
}

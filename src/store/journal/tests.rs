//! What a journal is believed to hold after a reboot, a torn write or a lost file.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::Journal;
use super::format::Frame;
use crate::bulk::Digest;
use crate::request::{Note, NotedId, Record};
use crate::targets::WriteIndices;

fn note(serial: u64) -> Note {
    let fingerprint = Digest::from_bytes([7; 16]);
    Note {
        serial,
        sender: Digest::from_bytes([9; 16]),
        expires: Duration::from_secs(1 << 40),
        targets: vec![("alias".into(), WriteIndices::new(["r-1"], false).with_routing(Some("r")))],
        ids: vec![NotedId { fingerprint, id: [b'A'; 20], target: 0, is_borrowed: false }],
    }
}

fn encode(frames: &[Frame]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|frame| frame.encode(&mut bytes));
    bytes
}

fn open(directory: &Path, files: &[(&str, &[u8])]) -> Vec<Note> {
    for (name, bytes) in [("version", &b"1\n"[..])].iter().chain(files) {
        fs::write(directory.join(name), bytes).unwrap();
    }
    Journal::open(directory, 10).unwrap().1
}

#[test]
fn a_journal_of_another_boot_is_believed_only_if_it_ends_closed() {
    let start = Frame::Start { boot: "another".into(), is_base: true };
    let [first, second] = [1, 2].map(|serial| Frame::Record(Record::Note(note(serial))));
    for (frames, notes) in [
        (vec![start.clone(), first.clone()], 0),
        (vec![start.clone(), first.clone(), Frame::Closed], 1),
        (vec![start, first, Frame::Closed, second], 0),
    ] {
        let directory = tempfile::tempdir().unwrap();
        assert_eq!(open(directory.path(), &[("journal-0", &encode(&frames))]).len(), notes);
    }
}

#[test]
fn a_segment_counts_only_with_its_base() {
    let start = |is_base| Frame::Start { boot: "another".into(), is_base };
    let base = encode(&[start(true), Frame::Record(Record::Note(note(1)))]);
    let rest = encode(&[start(false), Frame::Closed]);
    for (name, notes) in [("journal-4", 1), ("journal-5", 0)] {
        let directory = tempfile::tempdir().unwrap();
        assert_eq!(open(directory.path(), &[("journal-3", &base), (name, &rest)]).len(), notes);
    }
}

#[test]
fn a_frame_that_is_cut_off_or_has_a_changed_bit_is_damage() {
    let bytes = encode(&[Frame::Record(Record::Note(note(1)))]);
    for at in 0..bytes.len() {
        assert_eq!(Frame::read(&mut &bytes[..at]).is_err(), at > 0);
        let mut changed = bytes.clone();
        changed[at] ^= 1;
        assert!(Frame::read(&mut &changed[..]).is_err(), "{at}");
    }
}

/// Every later release has to read this.
#[test]
fn the_first_format_is_read() {
    let directory = tempfile::tempdir().unwrap();
    let stored = include_bytes!("../../../tests/formats/journal-1");
    assert_eq!(open(directory.path(), &[("journal-0", stored)]), [note(2)]);
}

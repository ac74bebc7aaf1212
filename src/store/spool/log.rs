//! One queue on the disk: segments that are only appended to, and a cursor that says how far they
//! have been delivered.
//!
//! A segment is named after the number of its first action, so the next one's name says where it
//! ends. After a restart or a failed write the log goes on in a new segment. So nothing that has been
//! acknowledged is ever truncated or written again.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tracing::warn;

use super::disk::{Disk, DiskFile};
use super::format::{Frame, Position};
use super::reader::{Entry, SegmentReader};
use crate::bulk::Digest;

const PREFIX: &str = "spool-";
const CURSOR: &str = "cursor";
/// The cursor's file has two slots that are written in turns, each in a block of its own.
const BLOCK: u64 = 4096;
/// Small writes go into zeros that were written ahead, since syncing a file that has not grown takes
/// half the time.
const MAX_ZEROS: u64 = 256 * 1024;
const SMALL_WRITE: u64 = 16 * 1024;

/// A file of zeros that is given up when the disk is full. Space comes back only as the spool is
/// delivered, a segment at a time, and that can first take room for the segment's dead letters.
const RESERVE: &str = "spool-reserve";
const RESERVE_BYTES: usize = 2 * MAX_SEGMENT_BYTES as usize;
/// A segment ends with the record that reaches this size.
pub const MAX_SEGMENT_BYTES: u64 = 1024 * 1024;

/// Names a queue.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct QueueKey {
    /// A hash of the user's name or the key's id.
    pub owner: Digest,
    /// A hash of the target's name.
    pub target: Digest,
}

/// What the logs of one directory share.
pub struct Volume {
    disk: Box<dyn Disk>,
    segment_bytes: u64,
    used_bytes: AtomicU64,
    reserve: Mutex<Reserve>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Reserve {
    Missing,
    Held,
    /// Nothing is appended until it has been made again, or that would take its room.
    Spent,
}

pub struct Log {
    volume: Arc<Volume>,
    pub key: QueueKey,
    /// Where the next frame goes, unless that takes a new segment. Held while appending.
    tail: Mutex<Option<Position>>,
    /// The slot that does not have the latest cursor, if there is a file. Held while writing to that.
    spare_slot: Mutex<Option<u64>>,
    /// Held only briefly.
    extent: Mutex<Extent>,
}

#[derive(Default)]
struct Extent {
    /// The size of each file, by its first action.
    segments: BTreeMap<u64, u64>,
    cursor: Position,
    /// The number after the last action that is on the disk.
    end: u64,
}

impl QueueKey {
    fn file(self, last_part: impl std::fmt::Display) -> String {
        let [owner, target] =
            [self.owner, self.target].map(|it| u128::from_be_bytes(it.to_bytes()));
        format!("{PREFIX}{owner:032x}-{target:032x}-{last_part}")
    }

    fn of_file(name: &str) -> Option<(Self, &str)> {
        let mut parts = name.strip_prefix(PREFIX)?.splitn(3, '-');
        let mut digest = || {
            Some(Digest::from_bytes(u128::from_str_radix(parts.next()?, 16).ok()?.to_be_bytes()))
        };
        Some((Self { owner: digest()?, target: digest()? }, parts.next()?))
    }
}

impl Volume {
    /// Returns the logs that are there too. Of each it reads no more than its last segment.
    pub fn open(disk: Box<dyn Disk>, segment_bytes: u64) -> io::Result<(Arc<Self>, Vec<Log>)> {
        let mut found: BTreeMap<QueueKey, BTreeMap<u64, u64>> = BTreeMap::new();
        let files = disk.list()?;
        let reserve = files
            .iter()
            .find(|(name, _)| name == RESERVE)
            .map_or(Reserve::Missing, |_| Reserve::Held)
            .into();
        for (name, size) in files {
            match QueueKey::of_file(&name)
                .map(|(key, last_part)| (key, last_part, last_part.parse()))
            {
                Some((key, _, Ok(first))) => _ = found.entry(key).or_default().insert(first, size),
                Some((key, CURSOR, _)) => _ = found.entry(key).or_default(),
                _ => {}
            }
        }
        let used_bytes = found.values().flat_map(BTreeMap::values).sum::<u64>().into();
        let volume = Arc::new(Self { disk, segment_bytes, used_bytes, reserve });
        let recover = |(key, segments)| Log::recover(volume.clone(), key, segments);
        let logs = found.into_iter().map(recover).collect::<io::Result<_>>()?;
        Ok((volume, logs))
    }

    /// The size of all segments.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Relaxed)
    }

    /// A disk that never had room for it is used without.
    fn make_reserve(&self) -> io::Result<()> {
        let reserve = &mut *self.reserve.lock();
        if *reserve == Reserve::Held {
            return Ok(());
        }
        let written =
            self.disk.create(RESERVE).and_then(|mut it| it.write_all(&vec![0; RESERVE_BYTES]));
        match written {
            Ok(()) => *reserve = Reserve::Held,
            Err(_) => _ = self.remove(RESERVE),
        }
        if *reserve == Reserve::Spent { written } else { Ok(()) }
    }

    /// Tells whether that has made room.
    pub fn spend_reserve(&self) -> bool {
        let reserve = &mut *self.reserve.lock();
        (*reserve == Reserve::Held && self.remove(RESERVE).is_ok())
            .then(|| *reserve = Reserve::Spent)
            .is_some()
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.disk.remove(name).or_else(allow_missing)
    }
}

impl Log {
    /// It has no files until something is appended.
    pub fn new(volume: Arc<Volume>, key: QueueKey) -> Self {
        let (tail, spare_slot, extent) = Default::default();
        Self { volume, key, tail, spare_slot, extent }
    }

    fn recover(
        volume: Arc<Volume>,
        key: QueueKey,
        mut segments: BTreeMap<u64, u64>,
    ) -> io::Result<Self> {
        let (disk, mut bytes) = (&*volume.disk, Vec::new());
        // Its process may have been killed before the sync, and later writes are going to rely on it.
        let read = |mut file: Box<dyn DiskFile>| {
            file.sync().and_then(|()| file.take(2 * BLOCK).read_to_end(&mut bytes))
        };
        disk.open(&key.file(CURSOR)).and_then(read).or_else(allow_missing)?;
        let slots = (0..).zip(bytes.chunks(BLOCK as usize));
        let saved = slots.filter_map(|(slot, bytes)| Some((slot, Position::decode(bytes)?)));
        let saved = saved.max_by_key(|(_, it)| (it.number, it.segment));
        let first = segments.keys().next().copied();
        if saved.is_none() && first.is_some() {
            warn!(
                file = key.file(CURSOR),
                "a cursor of the spool is lost, so its queue is delivered from the start"
            );
        }
        let cursor = saved.map_or(Position::start_of(first.unwrap_or(0)), |(_, cursor)| cursor);
        // A segment that is missing is then reported like a damaged one.
        segments.entry(cursor.segment).or_insert(0);

        let (last, size) =
            segments.last_key_value().map(|(last, size)| (*last, *size)).unwrap_or_default();
        let mut end = if cursor.segment == last { cursor } else { Position::start_of(last) };
        let mut reader = SegmentReader::open(disk, &key.file(last), end, size, None)?;
        while let Some(entry) = reader.next_entry()? {
            end = entry.end;
        }
        let extent = Extent { segments, cursor, end: end.number }.into();
        let spare_slot = saved.map(|(slot, _)| 1 - slot).into();
        Ok(Self { volume, key, tail: Mutex::default(), spare_slot, extent })
    }

    /// The numbers of the actions that have yet to be delivered.
    pub fn backlog(&self) -> std::ops::Range<u64> {
        let extent = self.extent.lock();
        extent.cursor.number..extent.end
    }

    /// The size of its segments.
    pub fn bytes(&self) -> u64 {
        self.extent.lock().segments.values().sum()
    }

    /// Returns once the frames are durable, with the number after their last action. After an error
    /// they may or may not be found again at the next start.
    pub fn append<'a>(&self, frames: impl IntoIterator<Item = &'a mut Frame>) -> io::Result<u64> {
        let (tail, disk) = (&mut *self.tail.lock(), &self.volume.disk);
        let (mut frames, mut end) = (frames.into_iter().peekable(), self.backlog().end);
        if *self.volume.reserve.lock() == Reserve::Spent {
            self.volume.make_reserve()?;
        }
        while frames.peek().is_some() {
            let (mut file, start) =
                match tail.take().filter(|it| it.offset < self.volume.segment_bytes) {
                    Some(position) => (disk.open(&self.key.file(position.segment))?, position),
                    None => (self.begin_segment(end)?, Position::start_of(end)),
                };
            let mut position = start;
            file.seek(SeekFrom::Start(start.offset))?;
            while let Some(frame) = frames.next_if(|_| position.offset < self.volume.segment_bytes)
            {
                file.write_all(frame.place(position))?;
                position = position.after(frame.header());
            }
            let mut size = self.extent.lock().segments.get(&start.segment).copied().unwrap_or(0);
            if position.offset > size {
                let is_small = position.offset - start.offset < SMALL_WRITE;
                // As much again as the queue has, so that an idle one stays small.
                let ahead = self
                    .bytes()
                    .clamp(BLOCK, MAX_ZEROS)
                    .min(self.volume.segment_bytes.saturating_sub(position.offset));
                let zeros = if is_small { ahead } else { 0 };
                file.write_all(&vec![0; zeros as usize])?;
                size = position.offset + zeros;
            }
            file.sync()?;
            self.set_size(start.segment, Some(size));
            end = position.number;
            self.extent.lock().end = end;
            *tail = Some(position);
        }
        Ok(end)
    }

    fn begin_segment(&self, first: u64) -> io::Result<Box<dyn DiskFile>> {
        self.volume.make_reserve()?;
        // The cursor gets its room now, so that a full disk can still be emptied.
        let spare_slot = &mut *self.spare_slot.lock();
        if spare_slot.is_none() {
            let mut extent = self.extent.lock();
            if extent.segments.is_empty() {
                extent.cursor = Position::start_of(first);
            }
            let cursor = extent.cursor;
            drop(extent);
            self.write_cursor(spare_slot, cursor)?;
        }
        let file = self.volume.disk.create(&self.key.file(first))?;
        self.set_size(first, Some(0));
        self.volume.disk.sync()?;
        Ok(file)
    }

    fn write_cursor(&self, spare_slot: &mut Option<u64>, cursor: Position) -> io::Result<()> {
        let (disk, name, mut bytes) = (&self.volume.disk, self.key.file(CURSOR), cursor.encode());
        let existing = spare_slot.map(|slot| Ok((disk.open(&name)?, slot))).transpose();
        let slot = match existing.or_else(allow_missing)? {
            Some((mut file, slot)) => {
                file.seek(SeekFrom::Start(slot * BLOCK))?;
                file.write_all(&bytes).and_then(|()| file.sync()).map(|()| slot)?
            }
            None => {
                *spare_slot = None;
                bytes.resize(2 * BLOCK as usize, 0);
                let mut file = disk.create(&name)?;
                file.write_all(&bytes)
                    .and_then(|()| file.sync())
                    .and_then(|()| disk.sync())
                    .map(|()| 0)?
            }
        };
        *spare_slot = Some(1 - slot);
        Ok(())
    }

    /// `None` for a segment that is gone.
    fn set_size(&self, segment: u64, size: Option<u64>) {
        let segments = &mut self.extent.lock().segments;
        let old = match size {
            Some(size) => segments.insert(segment, size),
            None => segments.remove(&segment),
        };
        self.volume.used_bytes.fetch_add(size.unwrap_or(0).wrapping_sub(old.unwrap_or(0)), Relaxed);
    }

    /// Gives `take` the entries from the cursor on, until it returns false.
    pub fn read(&self, mut take: impl FnMut(Entry) -> bool) -> io::Result<()> {
        let (mut position, end) = {
            let extent = self.extent.lock();
            (extent.cursor, extent.end)
        };
        while position.number < end {
            let (size, next) = {
                let segments = &self.extent.lock().segments;
                let next = segments.range(position.segment + 1..).next().map(|(next, _)| *next);
                (segments.get(&position.segment).copied().unwrap_or(0), next.unwrap_or(end))
            };
            let name = self.key.file(position.segment);
            let mut reader = SegmentReader::open(
                &*self.volume.disk,
                &name,
                position,
                size,
                Some(next.min(end)),
            )?;
            while let Some(entry) = reader.next_entry()? {
                if !take(entry) {
                    return Ok(());
                }
            }
            position = Position::start_of(next);
        }
        Ok(())
    }

    /// Makes it durable that all before `cursor` has been delivered, and frees what that takes.
    pub fn commit(&self, mut cursor: Position) -> io::Result<()> {
        let spare_slot = &mut *self.spare_slot.lock();
        if self.extent.lock().segments.contains_key(&cursor.number) {
            cursor = Position::start_of(cursor.number);
        }
        self.write_cursor(spare_slot, cursor)?;
        self.extent.lock().cursor = cursor;
        self.remove_segments_before(cursor.segment)
    }

    fn remove_segments_before(&self, end: u64) -> io::Result<()> {
        let segments: Vec<_> = self.extent.lock().segments.range(..end).map(|it| *it.0).collect();
        for segment in segments {
            self.volume.remove(&self.key.file(segment))?;
            self.set_size(segment, None);
        }
        Ok(())
    }

    /// Removes its files if all has been delivered.
    pub fn clear(&self) -> io::Result<()> {
        let (tail, spare_slot) = (&mut *self.tail.lock(), &mut *self.spare_slot.lock());
        if !self.backlog().is_empty() {
            return Ok(());
        }
        *tail = None;
        self.remove_segments_before(u64::MAX)?;
        if self.volume.used_bytes() == 0 {
            self.volume.spend_reserve();
            *self.volume.reserve.lock() = Reserve::Missing;
        }
        // A segment that came back without its cursor would be delivered again, over later writes.
        self.volume.disk.sync()?;
        *spare_slot = None;
        self.volume.remove(&self.key.file(CURSOR))?;
        self.volume.disk.sync()
    }

    pub fn has_segments(&self) -> bool {
        !self.extent.lock().segments.is_empty()
    }
}

fn allow_missing<T: Default>(error: io::Error) -> io::Result<T> {
    if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) }
}

//! Reads the frames of one segment, and finds the next one after damage.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::time::Duration;

use super::disk::{Disk, DiskFile};
use super::format::{HEADER_BYTES, Header, MAGIC, Position, Record};

const BUFFER_BYTES: usize = 64 * 1024;

/// What stands in a queue for a run of action numbers.
#[derive(Debug)]
pub struct Entry {
    pub first: u64,
    pub end: Position,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    /// With the time when it was spooled, since the Unix epoch.
    Record(Record, Duration),
    /// What is left of it, which may be nothing.
    Damaged(Vec<u8>),
}

pub struct SegmentReader {
    /// `None` if the file is gone.
    file: Option<BufReader<Box<dyn DiskFile>>>,
    position: Position,
    size: u64,
    /// The number after its last action, unless that has yet to be found out. Frames past it are
    /// from a write that failed.
    end: Option<u64>,
}

impl SegmentReader {
    pub fn open(
        disk: &dyn Disk,
        name: &str,
        position: Position,
        size: u64,
        end: Option<u64>,
    ) -> io::Result<Self> {
        let file = match disk.open(name) {
            Ok(mut file) => {
                file.seek(SeekFrom::Start(position.offset))?;
                Some(BufReader::with_capacity(BUFFER_BYTES, file))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        Ok(Self { file, position, size, end })
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let start = self.position;
        if self.end.is_some_and(|end| start.number >= end) {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        self.read(HEADER_BYTES as u64, &mut bytes)?;
        let content = match Header::read(&bytes, start.offset).filter(|it| it.first == start.number)
        {
            Some(header) => {
                bytes.clear();
                bytes.reserve_exact(self.size.min(header.length.into()) as usize);
                self.read(header.length.into(), &mut bytes)?;
                self.position = start.after(&header);
                let record = header.read_record(&bytes);
                record.map_or(Content::Damaged(bytes), |it| Content::Record(it, header.time))
            }
            None => {
                self.read(self.size.saturating_sub(start.offset), &mut bytes)?;
                self.skip_damage(&mut bytes)?;
                Content::Damaged(bytes)
            }
        };
        let has_actions = self.position.number > start.number;
        Ok(has_actions.then_some(Entry { first: start.number, end: self.position, content }))
    }

    fn read(&mut self, most: u64, out: &mut Vec<u8>) -> io::Result<()> {
        self.file.as_mut().map_or(Ok(0), |file| file.take(most).read_to_end(out)).map(drop)
    }

    /// Moves on to the next good header in `rest`, which is the rest of the file, and cuts that
    /// down to what was skipped.
    fn skip_damage(&mut self, rest: &mut Vec<u8>) -> io::Result<()> {
        let start = self.position;
        let is_ahead =
            |it: &Header| it.first > start.number && self.end.is_none_or(|end| it.first < end);
        let header_at = |at: usize| {
            let header = Header::read(&rest[at..], start.offset + at as u64).filter(is_ahead)?;
            Some((at, header.first))
        };
        let next = memchr::memmem::find_iter(rest, MAGIC).find_map(header_at);
        let skipped = next.map_or(rest.len(), |(at, _)| at);
        rest.truncate(
            rest[..skipped].iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1),
        );
        rest.shrink_to_fit();
        // How many actions are damaged at the very end of a queue cannot be known. They count as one,
        // so that the damage is read and reported.
        let at_end = self.end.unwrap_or(start.number + u64::from(!rest.is_empty()));
        let number = next.map_or(at_end, |(_, first)| first);
        self.position = Position { offset: start.offset + skipped as u64, number, ..start };
        let to = SeekFrom::Start(self.position.offset);
        self.file.as_mut().map_or(Ok(0), |file| file.seek(to)).map(drop)
    }
}

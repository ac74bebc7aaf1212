//! The journal's files, which are called `journal-N` and count from the latest base on.

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use super::format::{Frame, damaged};
use super::replay::Replay;
use crate::request::{Note, Record};
use crate::store::directory::Directory;

const PREFIX: &str = "journal-";
const DRAFT: &str = "journal.draft";
/// Linux makes a new one at each boot.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub struct Segments {
    directory: Directory,
    boot: Box<str>,
    max_ids: usize,
}

/// What some segments hold.
#[derive(Default)]
pub struct Contents {
    pub notes: Vec<Note>,
    /// Nothing that was written to them can have been lost with the machine's page cache.
    pub is_whole: bool,
}

impl Segments {
    pub fn new(directory: Directory, max_ids: usize) -> Self {
        let boot = fs::read_to_string(BOOT_ID).unwrap_or_default().trim().into();
        Self { directory, boot, max_ids }
    }

    fn path(&self, number: u64) -> PathBuf {
        self.directory.path().join(format!("{PREFIX}{number}"))
    }

    /// Fails if the segment is gone.
    pub fn check(&self, number: u64) -> io::Result<()> {
        fs::metadata(self.path(number)).map(drop)
    }

    /// The oldest first.
    pub fn numbers(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(self.directory.path())? {
            let name = entry?.file_name();
            let number = || name.to_str()?.strip_prefix(PREFIX)?.parse::<u32>().ok();
            numbers.extend(number().map(u64::from));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Reads the segment `last`, and those before it back to a base.
    pub fn read(&self, last: u64) -> io::Result<Contents> {
        let (mut files, mut is_same_boot) = (Vec::new(), !self.boot.is_empty());
        for number in (0..=last).rev() {
            let mut file = BufReader::with_capacity(1 << 16, File::open(self.path(number))?);
            let Some(Frame::Start { boot, is_base }) = Frame::read(&mut file)? else {
                return Err(damaged("a file has no beginning"));
            };
            is_same_boot &= boot == self.boot;
            files.push(file);
            if is_base {
                break;
            }
        }
        let (mut replay, mut is_closed) = (Replay::default(), false);
        for mut file in files.into_iter().rev() {
            while let Some(frame) = Frame::read(&mut file)? {
                is_closed = frame == Frame::Closed;
                if let Frame::Record(record) = frame {
                    replay.apply(record);
                }
            }
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(Contents {
            notes: replay.finish(now, self.max_ids),
            is_whole: is_same_boot || is_closed,
        })
    }

    /// Begins the segment `number`, in place of any that has it. With `base`, it has those notes,
    /// and the segments before it are deleted.
    pub fn create(&self, number: u64, base: Option<&[Note]>) -> io::Result<File> {
        let (mut file, mut bytes) = (self.directory.create(DRAFT)?, Vec::new());
        Frame::Start { boot: self.boot.clone(), is_base: base.is_some() }.encode(&mut bytes);
        for note in base.unwrap_or_default() {
            Frame::Record(Record::Note(note.clone())).encode(&mut bytes);
        }
        file.write_all(&bytes)?;
        fs::rename(self.directory.path().join(DRAFT), self.path(number))?;
        if base.is_some() {
            self.delete_before(number)?;
        }
        Ok(file)
    }

    /// The oldest go first, so that no note outlasts its strike.
    pub fn delete_before(&self, number: u64) -> io::Result<()> {
        let mut older = self.numbers()?.into_iter().filter(|it| *it < number);
        older.try_for_each(|it| fs::remove_file(self.path(it)))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.numbers()?.into_iter().try_for_each(|it| File::open(self.path(it))?.sync_all())?;
        self.directory.sync()
    }
}

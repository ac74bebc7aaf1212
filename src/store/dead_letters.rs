//! The file of dead letters, which the proxy and the commands may use at the same time.
//!
//! Each line is `1 CRC JSON`: the format's version, the CRC-32 of the JSON in hexadecimal, and a
//! [`Letter`]. Whoever changes the file holds a lock on another one beside it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use super::checksum::crc32;
use super::directory::{Directory, DirectoryError, private};
use super::letter::Letter;

const LETTERS: &str = "dead-letters";
const LOCK: &str = "dead-letters.lock";
const REPLAY_LOCK: &str = "dead-letters.replay";
const DRAFT: &str = "dead-letters.draft";
/// The settings by which the proxy reaches its cluster, so that a replay finds the same one.
const CLUSTER: &str = "dead-letters.toml";

pub struct DeadLetters {
    directory: PathBuf,
}

pub enum Line {
    Letter(Box<Letter>),
    Damaged,
}

impl DeadLetters {
    pub fn at(directory: &Path) -> Self {
        Self { directory: directory.into() }
    }

    /// The same for a command, which must not take a mistyped path for a directory without letters.
    pub fn open_existing(directory: &Path) -> Result<Self, DirectoryError> {
        Directory::check(directory).map(|()| Self::at(directory))
    }

    pub fn path(&self) -> PathBuf {
        self.directory.join(LETTERS)
    }

    pub fn cluster_path(&self) -> PathBuf {
        self.directory.join(CLUSTER)
    }

    pub fn bytes(&self) -> u64 {
        fs::metadata(self.path()).map_or(0, |it| it.len())
    }

    /// Opens a file for appending. It belongs to the directory's owner, also if root makes it.
    fn open(&self, name: &str) -> io::Result<File> {
        let file = private().append(true).open(self.directory.join(name))?;
        let owner = fs::metadata(&self.directory)?.uid();
        if file.metadata()?.uid() != owner {
            fchown(&file, Some(owner), None)?;
        }
        Ok(file)
    }

    fn lock(&self) -> io::Result<File> {
        self.lock_on(LOCK)
    }

    fn lock_on(&self, name: &str) -> io::Result<File> {
        let file = self.open(name)?;
        file.lock().map(|()| file)
    }

    /// Waits for any other replay, which would send the same letters.
    pub fn lock_for_replay(&self) -> io::Result<File> {
        self.lock_on(REPLAY_LOCK)
    }

    pub fn note_cluster(&self, settings: &str) -> io::Result<()> {
        if fs::read(self.cluster_path()).is_ok_and(|known| known == settings.as_bytes()) {
            return Ok(());
        }
        let mut file = self.open(CLUSTER)?;
        file.set_len(0)?;
        file.write_all(settings.as_bytes()).and_then(|()| file.sync_data())
    }

    /// Returns once the letters are durable.
    pub fn append(&self, letters: &[Letter]) -> io::Result<()> {
        let (_lock, file) = (self.lock()?, self.open(LETTERS)?);
        let size = file.metadata()?.len();
        let write = || {
            let mut out = BufWriter::new(&file);
            for letter in letters {
                let json = serde_json::to_string(letter)?;
                // The first line break ends a line that a crash has cut off.
                write!(out, "\n1 {:08x} {json}\n", crc32(&[json.as_bytes()]))?;
            }
            out.flush()?;
            file.sync_data()?;
            if size == 0 { File::open(&self.directory)?.sync_all() } else { Ok(()) }
        };
        write().inspect_err(|_| _ = file.set_len(size))
    }

    /// The lines that the file has now.
    pub fn read(&self) -> io::Result<impl Iterator<Item = io::Result<Line>> + use<>> {
        let _lock = self.path().try_exists()?.then(|| self.lock()).transpose()?;
        Ok(self.lines()?.map(|line| line.map(|line| parse(&line))))
    }

    fn lines(&self) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
        let file = self.path().try_exists()?.then(|| File::open(self.path())).transpose()?;
        let size = self.bytes();
        let lines = file.into_iter().flat_map(move |it| BufReader::new(it.take(size)).split(b'\n'));
        Ok(lines.filter(|line| !line.as_ref().is_ok_and(Vec::is_empty)))
    }

    /// Drops the lines that `is_done`. If that is all of them, it needs no room on the disk.
    pub fn remove(&self, mut is_done: impl FnMut(&Line) -> bool) -> io::Result<()> {
        if !self.path().try_exists()? {
            return Ok(());
        }
        let (_lock, draft_path) = (self.lock()?, self.directory.join(DRAFT));
        let mut rewrite = || {
            let mut draft = None;
            for line in self.lines()? {
                let line = line?;
                if is_done(&parse(&line)) {
                    continue;
                }
                let out = match &mut draft {
                    Some(out) => out,
                    None => draft.insert(BufWriter::new(self.open(DRAFT)?)),
                };
                [b"\n", &line[..], b"\n"].iter().try_for_each(|part| out.write_all(part))?;
            }
            match draft {
                Some(out) => out
                    .into_inner()?
                    .sync_data()
                    .and_then(|()| fs::rename(&draft_path, self.path())),
                None => fs::remove_file(self.path()),
            }
        };
        // One that is left from a crash, or from a failure here, only takes room.
        _ = fs::remove_file(&draft_path);
        rewrite().inspect_err(|_| _ = fs::remove_file(&draft_path))?;
        File::open(&self.directory)?.sync_all()
    }
}

fn parse(line: &[u8]) -> Line {
    let letter = || {
        let (checksum, json) = str::from_utf8(line).ok()?.strip_prefix("1 ")?.split_once(' ')?;
        (u32::from_str_radix(checksum, 16) == Ok(crc32(&[json.as_bytes()]))).then_some(())?;
        serde_json::from_str(json).ok()
    };
    letter().map_or(Line::Damaged, Line::Letter)
}

//! The few file operations that the spool needs, as a trait so that tests can cut the power.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use crate::store::directory::{Directory, DirectoryError, private};

/// One directory. Nothing is durable until it has been synced.
pub trait Disk: Send + Sync {
    /// The name and the size of each file.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    /// An empty file, in place of any that has the name.
    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the names of its files durable.
    fn sync(&self) -> io::Result<()>;
}

pub trait DiskFile: Read + Write + Seek + Send {
    fn sync(&mut self) -> io::Result<()>;
}

pub struct DataDirectory {
    path: PathBuf,
    /// Locked for as long as the spool is in use. The journal lets go of its own lock after a failure.
    handle: File,
}

impl DataDirectory {
    pub fn open(path: &Path) -> Result<Self, DirectoryError> {
        let _checked = Directory::open(path)?;
        let handle = File::open(path)?;
        handle.try_lock()?;
        Ok(Self { path: path.into(), handle })
    }
}

impl Disk for DataDirectory {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok((entry.file_name().to_string_lossy().into(), entry.metadata()?.len()))
        };
        fs::read_dir(&self.path)?.map(describe).collect()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(File::options().read(true).write(true).open(self.path.join(name))?))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(private().write(true).truncate(true).open(self.path.join(name))?))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }
}

impl DiskFile for File {
    fn sync(&mut self) -> io::Result<()> {
        self.sync_data()
    }
}

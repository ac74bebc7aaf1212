//! Opens the data directory: private to its user, used by one process, and of a known version.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// The file that holds the format's version, and the lock.
const MARKER: &str = "version";
const VERSION: &str = "1";
const PRIVATE: u32 = 0o700;

#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error("another bulkweir is using it")]
    Locked,
    #[error("it has the format version {0:?}, and this release knows only {VERSION}")]
    OtherVersion(String),
    #[error("it is open to other users and holds other files; name a directory of its own")]
    Shared,
    #[error("it cannot be made private ({0}); name a new directory below it")]
    NotOwned(io::Error),
    #[error("{0}")]
    Io(#[from] io::Error),
}

pub struct Directory {
    path: PathBuf,
    /// Closing it ends the lock, also when the process is killed.
    _marker: File,
}

impl Directory {
    pub fn open(path: &Path) -> Result<Self, DirectoryError> {
        DirBuilder::new().recursive(true).mode(PRIVATE).create(path)?;
        if fs::metadata(path)?.permissions().mode() & 0o077 != 0 {
            // Something like /tmp must not be closed to everyone else.
            if !path.join(MARKER).exists() && fs::read_dir(path)?.next().is_some() {
                return Err(DirectoryError::Shared);
            }
            fs::set_permissions(path, Permissions::from_mode(PRIVATE))
                .map_err(DirectoryError::NotOwned)?;
        }
        let mut marker = private().read(true).append(true).open(path.join(MARKER))?;
        marker.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => DirectoryError::Locked,
            TryLockError::Error(error) => error.into(),
        })?;
        let mut version = Vec::new();
        (&marker).take(32).read_to_end(&mut version)?;
        match String::from_utf8_lossy(&version).trim() {
            "" => marker.write_all(format!("{VERSION}\n").as_bytes())?,
            VERSION => {}
            other => return Err(DirectoryError::OtherVersion(other.into())),
        }
        Ok(Self { path: path.into(), _marker: marker })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// An empty file, in place of any that has the name.
    pub fn create(&self, name: &str) -> io::Result<File> {
        private().write(true).truncate(true).open(self.path.join(name))
    }

    /// Makes the names of its files durable.
    pub fn sync(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).mode(0o600);
    options
}

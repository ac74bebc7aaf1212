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
    #[error("it is not the data directory of a bulkweir")]
    Unused,
    #[error("{0}")]
    Io(#[from] io::Error),
}

impl From<TryLockError> for DirectoryError {
    fn from(error: TryLockError) -> Self {
        match error {
            TryLockError::WouldBlock => Self::Locked,
            TryLockError::Error(error) => error.into(),
        }
    }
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
        marker.try_lock()?;
        if !has_version(&marker)? {
            marker.write_all(format!("{VERSION}\n").as_bytes())?;
        }
        Ok(Self { path: path.into(), _marker: marker })
    }

    /// Fails unless a proxy has used it, of a release that this one can follow.
    pub fn check(path: &Path) -> Result<(), DirectoryError> {
        match File::open(path.join(MARKER)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(DirectoryError::Unused),
            marker => has_version(&marker?).map(drop),
        }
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

/// False for a marker that is still empty.
fn has_version(marker: &File) -> Result<bool, DirectoryError> {
    let mut version = Vec::new();
    marker.take(32).read_to_end(&mut version)?;
    match String::from_utf8_lossy(&version).trim() {
        "" => Ok(false),
        VERSION => Ok(true),
        other => Err(DirectoryError::OtherVersion(other.into())),
    }
}

pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).mode(0o600);
    options
}

//! The spool's files: one log for each queue. `docs/spool.md` says why they are not in an embedded store.

mod disk;
mod format;
mod log;
mod reader;

pub use self::disk::{DataDirectory, Disk, DiskFile};
pub use self::format::{Envelope, Frame, Marks, Position, Record};
pub use self::log::{Log, MAX_SEGMENT_BYTES, QueueKey, Volume};
pub use self::reader::{Content, Entry};

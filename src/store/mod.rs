//! The data directory, and the journal in it.

mod directory;
pub mod journal;

pub use self::directory::DirectoryError;
pub use self::journal::{Journal, JournalStatus};

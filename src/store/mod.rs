//! The data directory, and what is in it: the journal, the spool and the dead letters.

mod checksum;
mod dead_letters;
mod directory;
pub mod journal;
mod letter;
pub mod spool;

pub use self::dead_letters::{DeadLetters, Line};
pub use self::directory::DirectoryError;
pub use self::journal::{Journal, JournalStatus};
pub use self::letter::Letter;

//! Resident memory under slow readers.

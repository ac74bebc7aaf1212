//! Reservations for what is on its way to the disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Reservations(Arc<AtomicU64>);

pub struct Room {
    bytes: u64,
    all_reserved: Arc<AtomicU64>,
}

impl Reservations {
    /// `None` if all of them together would be more than is `free`.
    pub fn reserve(&self, bytes: u64, free: u64) -> Option<Room> {
        let add = |reserved: u64| Some(reserved + bytes).filter(|all| *all <= free);
        self.0
            .try_update(Relaxed, Relaxed, add)
            .ok()
            .map(|_| Room { bytes, all_reserved: self.0.clone() })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.all_reserved.fetch_sub(self.bytes, Relaxed);
    }
}

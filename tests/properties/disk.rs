//! A simulated directory that can fill up, fail to sync, and lose its power.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use bulkweir::store::spool::{Disk, DiskFile};
use fastrand::Rng;

use crate::seeds::one_in;

/// What the disk writes whole or not at all.
const SECTOR: usize = 512;

#[derive(Default)]
pub struct Inode {
    /// What a read returns.
    pub cached: Vec<u8>,
    pub durable: Vec<u8>,
}

#[derive(Default)]
pub struct State {
    pub inodes: Vec<Inode>,
    pub names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    /// After so many more changes the machine is off, and all fails.
    pub changes_left: Option<usize>,
    /// One in so many changes fails, as on a full or broken disk.
    pub failure_odds: Option<u32>,
    pub failed_syncs: usize,
    pub failed_writes: usize,
    rng: Option<Rng>,
}

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<State>>);

struct File {
    disk: SimulatedDisk,
    inode: usize,
    offset: usize,
}

impl State {
    fn rng(&mut self) -> &mut Rng {
        self.rng.as_mut().unwrap()
    }

    fn begin_change(&mut self) -> io::Result<()> {
        if let Some(left) = &mut self.changes_left {
            *left = left.checked_sub(1).ok_or(io::ErrorKind::Other)?;
        }
        let odds = self.failure_odds;
        if odds.is_some_and(|odds| one_in(self.rng(), odds)) {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            Ok(())
        }
    }

    /// Each sector that was not synced is written or not, and so is each change of a size or a name.
    pub fn lose_power(&mut self) {
        let rng = &mut self.rng().fork();
        for inode in &mut self.inodes {
            let mut bytes = inode.durable.clone();
            if rng.bool() {
                bytes.resize(inode.cached.len(), 0);
            }
            for (old, new) in
                bytes.chunks_mut(SECTOR).zip(inode.cached.chunks(SECTOR)).filter(|_| rng.bool())
            {
                old.iter_mut().zip(new).for_each(|(old, new)| *old = *new);
            }
            *inode = Inode { cached: bytes.clone(), durable: bytes };
        }
        let all: Vec<_> = self.names.keys().chain(self.durable_names.keys()).cloned().collect();
        for name in all.into_iter().filter(|_| rng.bool()) {
            match self.names.get(&name) {
                Some(inode) => self.durable_names.insert(name, *inode),
                None => self.durable_names.remove(&name),
            };
        }
        self.names = self.durable_names.clone();
    }
}

impl SimulatedDisk {
    pub fn new(rng: Rng) -> Self {
        Self(Mutex::new(State { rng: Some(rng), ..State::default() }).into())
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Disk for SimulatedDisk {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let state = self.state();
        Ok(state
            .names
            .iter()
            .map(|(name, at)| (name.clone(), state.inodes[*at].cached.len() as u64))
            .collect())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let inode = *self.state().names.get(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(Box::new(File { disk: self.clone(), inode, offset: 0 }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let state = &mut *self.state();
        state.begin_change()?;
        let inode = *state.names.entry(name.into()).or_insert_with(|| {
            state.inodes.push(Inode::default());
            state.inodes.len() - 1
        });
        state.inodes[inode].cached.clear();
        Ok(Box::new(File { disk: self.clone(), inode, offset: 0 }))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let state = &mut *self.state();
        state.begin_change()?;
        let inode = state.names.remove(name).ok_or(io::ErrorKind::NotFound)?;
        // Never synced, so nothing can depend on it.
        if state.inodes[inode].durable.is_empty() {
            state.inodes[inode].cached = Vec::new();
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.state();
        state.begin_change().map(|()| state.durable_names = state.names.clone())
    }
}

impl Read for File {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let read = self.disk.state().inodes[self.inode]
            .cached
            .get(self.offset..)
            .unwrap_or_default()
            .read(out)?;
        self.offset += read;
        Ok(read)
    }
}

impl Write for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let state = &mut *self.disk.state();
        state.begin_change().inspect_err(|_| state.failed_writes += 1)?;
        // The reserve is large, and what it holds does not matter.
        if bytes.len() >= 1 << 20 {
            return Ok(bytes.len());
        }
        let length =
            if one_in(state.rng(), 4) { state.rng().usize(1..=bytes.len()) } else { bytes.len() };
        let cached = &mut state.inodes[self.inode].cached;
        cached.resize(cached.len().max(self.offset + length), 0);
        cached[self.offset..][..length].copy_from_slice(&bytes[..length]);
        self.offset += length;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(offset) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.offset = offset as usize;
        Ok(offset)
    }
}

impl DiskFile for File {
    fn sync(&mut self) -> io::Result<()> {
        let state = &mut *self.disk.state();
        let (result, drops_pages) = (state.begin_change(), state.rng().bool());
        state.failed_syncs += usize::from(result.is_err());
        let Inode { cached, durable } = &mut state.inodes[self.inode];
        match result {
            Ok(()) => durable.clone_from(cached),
            // Linux marks the pages as clean, so a later sync succeeds without them.
            Err(_) if drops_pages => cached.clone_from(durable),
            Err(_) => {}
        }
        result
    }
}

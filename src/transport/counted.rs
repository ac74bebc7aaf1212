//! A connection to the cluster that counts against a limit for as long as it is open.

use std::ops::{Deref, DerefMut};
use std::pin::Pin;

use hyper_util::client::legacy::connect::{Connected, Connection};
use tokio::sync::OwnedSemaphorePermit;

/// Used inside a `Pin`, for which hyper passes reads and writes on to the stream.
pub(super) struct Counted<S> {
    pub stream: S,
    pub _permit: OwnedSemaphorePermit,
}

impl<S: Connection> Connection for Pin<Counted<S>> {
    fn connected(&self) -> Connected {
        S::connected(self)
    }
}

impl<S> Deref for Counted<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.stream
    }
}

impl<S> DerefMut for Counted<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.stream
    }
}

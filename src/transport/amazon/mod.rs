//! Signs the proxy's own calls, and those that are lent its login, with AWS Signature Version 4.

mod cache;
mod chain;
pub mod payload;
pub mod sign;

use std::sync::Arc;

use self::chain::Chain;
use super::client::Client;
use crate::config::{Settings, SigningScope};
use crate::memory::Memory;

/// The state of both layers.
pub struct Signer {
    scope: SigningScope,
    chain: Arc<Chain>,
    client: Arc<Client>,
    memory: Memory,
}

impl Signer {
    pub fn new(settings: &Settings, client: Arc<Client>, memory: Memory) -> Option<Arc<Self>> {
        let scope = settings.keys.signing.clone()?;
        Some(Arc::new(Self { chain: Chain::new(&scope.region), scope, client, memory }))
    }
}

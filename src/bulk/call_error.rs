//! The ways in which a call to the cluster can end without a reply.

/// The text is for people, and holds nothing that a client sent.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("cannot reach {0}")]
    NeverSent(String),
    #[error("no whole reply from {0}")]
    MaybeSent(String),
    #[error("no reply from {0} in time")]
    TimedOut(String),
    #[error("cannot take the answer of {0}")]
    TooLarge(String),
    #[error("bulkweir shut down before the reply came")]
    ShutDown,
}

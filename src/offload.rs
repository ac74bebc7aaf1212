//! Moves work that takes long off the threads that serve connections.

/// Work on more bytes than this would hold up an I/O thread for too long.
const INLINE_BYTES: usize = 1024 * 1024;
/// Compressing a byte takes about as long as scanning this many.
pub const GZIP_WORK: usize = 8;

/// Runs work on `bytes` bytes: at once if they are few, else on a thread that serves no client.
pub async fn run_heavy<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= INLINE_BYTES { work() } else { run_blocking(work).await }
}

/// Runs work on a thread that serves no client. It goes on if the future is dropped.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and will drop this task too.
        Err(_) => std::future::pending().await,
    }
}

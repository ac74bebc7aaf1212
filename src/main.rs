//! Flags, signals and the exit code.

use std::process::ExitCode;

use bulkweir::config::{Layer, Settings};
use clap::Parser;
use tokio::runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Each request makes hyper allocate a new read buffer, which the system allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Merges bulk requests for Elasticsearch and OpenSearch, and answers truthfully
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run the proxy
    ///
    /// Each flag is also a variable, such as BULKWEIR_CA_FILE, and a key of the settings file,
    /// such as ca_file. Flags win over variables, and variables over the file.
    Serve(Layer),
}

fn main() -> ExitCode {
    let Command::Serve(flags) = Command::parse();
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    let (error, code) = match Settings::load(flags, variables).map(serve) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (error, 1),
        Err(error) => (error.into(), 2),
    };
    eprintln!("error: {error}");
    ExitCode::from(code)
}

fn serve(settings: Settings) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(settings.log)
        .with_target(false)
        .init();
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    // One thread needs no work stealing, and wakes no other thread for each request.
    let mut builder = match settings.threads {
        1 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = builder
        .worker_threads(settings.threads)
        .max_blocking_threads(cores + 2)
        .enable_all()
        .build()?;
    let result = runtime.block_on(async {
        let stop = CancellationToken::new();
        for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
            let (mut signals, stop) = (signal(kind)?, stop.clone());
            tokio::spawn(async move {
                signals.recv().await;
                stop.cancel();
            });
        }
        Ok(bulkweir::serve(settings, stop).await?)
    });
    // A name look-up that hangs must not delay the exit.
    runtime.shutdown_background();
    result
}

//! Flags, signals and the exit code.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use bulkweir::config::{ConfigError, Layer, Settings};
use bulkweir::dead_letters;
use bulkweir::signals::stop_on_signals;
use clap::{ArgMatches, CommandFactory, Parser};
use tokio::runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tracing_appender::non_blocking::NonBlockingBuilder;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// How many lines may wait for the reader of the log.
const LOG_LINES: usize = 4096;
/// The exit code after a clean stop that has left actions in the spool.
const SPOOL_NOT_EMPTY: u8 = 3;
const SIGXFSZ: i32 = 25;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(400);

/// Each request makes hyper allocate a new read buffer, which the system allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Merges bulk requests for Elasticsearch and OpenSearch, and answers truthfully
///
/// Each flag is also a variable, such as BULKWEIR_CA_FILE, and a key of the settings file, such as
/// ca_file. Flags win over variables, and variables over the file.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run the proxy. SIGHUP reloads its rules and its list of nodes
    Serve(Layer),
    /// Print the settings as they take effect, connect to the cluster, and say what was found
    Check {
        /// An index, alias or data stream to look up; may be repeated
        #[arg(long = "index", value_name = "NAME")]
        indices: Vec<String>,
        #[command(flatten)]
        flags: Layer,
    },
    /// List, replay or purge the actions that the cluster has refused
    #[command(subcommand)]
    DeadLetters(dead_letters::Command),
}

fn main() -> ExitCode {
    // Unlike a parsed `Layer`, the matches tell a flag that was given from one left at its default.
    let mut flags = Command::command().get_matches();
    while let Some((_, inner)) = flags.remove_subcommand() {
        flags = inner;
    }
    let result = match Command::parse() {
        Command::Serve(_) => serve(flags),
        Command::Check { indices, .. } => check(&flags, &indices),
        Command::DeadLetters(command) => {
            run(1, command.run(&flags, &variables(), std::io::stdout().lock())).map(success_if)
        }
    };
    result.unwrap_or_else(|error| {
        _ = writeln!(std::io::stderr(), "error: {error}");
        ExitCode::from(if error.is::<ConfigError>() { 2 } else { 1 })
    })
}

fn variables() -> Vec<(String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

fn load(flags: &ArgMatches) -> Result<Settings, ConfigError> {
    Settings::load(flags, &variables())
}

fn success_if(holds: bool) -> ExitCode {
    if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn check(flags: &ArgMatches, indices: &[String]) -> anyhow::Result<ExitCode> {
    let settings = load(flags)?;
    run(1, bulkweir::check(&settings, indices, std::io::stdout())).map(success_if)
}

fn serve(flags: ArgMatches) -> anyhow::Result<ExitCode> {
    let settings = load(&flags)?;
    // A thread of its own writes the log. If its reader stalls or goes away, lines are lost and
    // nothing else happens.
    let (log, flush) =
        NonBlockingBuilder::default().buffered_lines_limit(LOG_LINES).finish(std::io::stderr());
    tracing_subscriber::fmt()
        .with_writer(log)
        .log_internal_errors(false)
        .with_max_level(settings.log)
        .with_target(false)
        .finish()
        // The AWS crates log every attempt, with key ids. The transport logs what matters of that.
        .with(Targets::new().with_default(settings.log).with_target("aws_", LevelFilter::OFF))
        .init();
    run(settings.threads, async {
        let stop = stop_on_signals()?;
        // Past a limit on the size of files, a write is to fail, and not the process.
        let _ignored = signal(SignalKind::from_raw(SIGXFSZ))?;
        let (mut hangups, (reload, reloads)) = (signal(SignalKind::hangup())?, mpsc::channel(1));
        tokio::spawn(async move {
            while hangups.recv().await.is_some() && reload.send(load(&flags)).await.is_ok() {}
        });
        let served = bulkweir::serve(settings, reloads, stop).await;
        // The last flush can wait for ever on a reader that has stalled.
        _ = tokio::time::timeout(FLUSH_TIMEOUT, tokio::task::spawn_blocking(|| drop(flush))).await;
        Ok(if served? == 0 { ExitCode::SUCCESS } else { ExitCode::from(SPOOL_NOT_EMPTY) })
    })
}

fn run<T>(threads: usize, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    // One thread needs no work stealing, and wakes no other thread for each request.
    let mut builder = match threads {
        1 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // Beside work for the cores, some wait for names, files and the large replies of look-ups.
    let runtime =
        builder.worker_threads(threads).max_blocking_threads(cores + 6).enable_all().build()?;
    let result = runtime.block_on(work);
    // A name look-up that hangs must not delay the exit.
    runtime.shutdown_background();
    result
}

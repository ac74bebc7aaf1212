mod cli;

use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Load generator, simulated node and fault injector for bulkweir
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run a simulated Elasticsearch or OpenSearch node
    Node(cli::serve::NodeArgs),
    /// Load one URL and check what the node holds against what it acknowledged
    Run(cli::measure::RunArgs),
    /// Run one scenario direct and through a proxy, in turn
    Compare(cli::measure::CompareArgs),
    /// List the built-in scenarios, or print one to start your own from
    Scenarios(cli::measure::ScenariosArgs),
    /// Start a simulated node and a proxy, compare, and leave both up
    Demo(cli::demo::DemoArgs),
    /// Relay to a node and spoil a share of the bulks
    Inject(cli::serve::InjectArgs),
    /// Count lost, duplicated and misordered writes under faults, direct and through a proxy
    Chaos(cli::chaos::ChaosArgs),
}

// One thread, to leave the other cores to whatever is being measured.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = run(Command::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

async fn run(command: Command) -> anyhow::Result<()> {
    // Every writer takes a descriptor. If this fails, those over the limit report that they cannot connect.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();

    let stop = CancellationToken::new();
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    // The first signal lets the command delete its index and end its proxy; the second does not wait.
    let signals = async {
        signalled().await;
        stop.cancel();
        signalled().await;
    };
    let work = async {
        match command {
            Command::Node(args) => args.run(&stop).await,
            Command::Run(args) => args.run(&stop).await,
            Command::Compare(args) => args.run(&stop).await,
            Command::Scenarios(args) => args.run(),
            Command::Demo(args) => args.run(&stop).await,
            Command::Inject(args) => args.run(&stop).await,
            Command::Chaos(args) => args.run(&stop).await,
        }
    };
    tokio::select! {
        result = work => result,
        () = signals => anyhow::bail!("interrupted"),
    }
}

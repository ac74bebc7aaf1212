//! Other processes: starting and ending a proxy, and reading CPU time.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use http::Method;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::Error;
use crate::client::Endpoint;
use crate::cluster::Cluster;

/// The command may be a `cargo run` that has to build the proxy first.
const START_TIMEOUT: Duration = Duration::from_secs(900);
/// A little longer than the proxy takes to drain.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// User and system time of a process and its running children, such as nginx's workers. Linux only.
pub fn cpu_time(pid: u32) -> Result<Duration, Error> {
    let unreadable =
        || Error::Process(format!("cannot read the CPU time of process {pid} from /proc"));
    let (_, own) = read_stat(Path::new(&format!("/proc/{pid}"))).ok_or_else(unreadable)?;
    let others = fs::read_dir("/proc").map_err(|_| unreadable())?.flatten();
    let numbered =
        others.filter(|entry| entry.file_name().to_string_lossy().parse::<u32>().is_ok());
    let children =
        numbered.filter_map(|entry| read_stat(&entry.path())).filter(|(parent, _)| *parent == pid);
    let ticks = own + children.map(|(_, ticks)| ticks).sum::<u64>();
    Ok(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
}

fn read_stat(process: &Path) -> Option<(u32, u64)> {
    parse_stat(&fs::read_to_string(process.join("stat")).ok()?)
}

/// The parent and the clock ticks used. The name before them may contain anything.
fn parse_stat(stat: &str) -> Option<(u32, u64)> {
    let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let ticks = |at: usize| fields.get(at)?.parse::<u64>().ok();
    Some((fields.get(1)?.parse().ok()?, ticks(11)? + ticks(12)?))
}

/// A proxy that this process started. Killed if dropped.
pub struct Proxy {
    child: Child,
    pub url: String,
    pub admin_url: String,
}

impl Proxy {
    /// A loopback address whose port `start` will choose.
    pub const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

    /// Runs `command` with `serve` and its addresses appended, and waits until it is ready.
    /// `extra` goes after those.
    pub async fn start(
        command: &[String],
        extra: &[String],
        listen: SocketAddr,
        admin: SocketAddr,
        upstream: &str,
    ) -> Result<Self, Error> {
        let (program, arguments) =
            command.split_first().ok_or_else(|| Error::Setting("no proxy command".into()))?;
        let [listen, admin] = free([listen, admin])?;
        let child = Command::new(program)
            .args(arguments)
            .args(["serve", "--listen", &listen, "--admin", &admin, "--upstream", upstream])
            .args(extra)
            .stdin(Stdio::null())
            // Our own output may be JSON that somebody parses.
            .stdout(std::io::stderr())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| Error::Process(format!("cannot run `{program}`: {error}")))?;
        let mut proxy =
            Self { child, url: format!("http://{listen}"), admin_url: format!("http://{admin}") };
        let admin = Cluster(Endpoint::new(&proxy.admin_url)?);
        let ready = async {
            while admin.call(Method::GET, "/readyz", None).await.is_err() {
                sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            status = proxy.exited() => Err(Error::Process(format!("the proxy ended before it was ready ({})", status?))),
            ready = timeout(START_TIMEOUT, ready) => match ready {
                Ok(()) => Ok(proxy),
                Err(_) => Err(Error::Timeout("the proxy's /readyz".into())),
            },
        }
    }

    pub async fn exited(&mut self) -> Result<ExitStatus, Error> {
        self.child.wait().await.map_err(|error| Error::Process(error.to_string()))
    }

    /// Sends SIGTERM, and SIGKILL if that does not end it.
    pub async fn stop(mut self) {
        if let Some(pid) = self.child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            kill_process(pid, Signal::TERM).ok();
            timeout(STOP_TIMEOUT, self.child.wait()).await.ok();
        }
    }
}

/// Fails if a port is taken, or the load would go to whatever holds it.
fn free(addresses: [SocketAddr; 2]) -> Result<[String; 2], Error> {
    let [first, second] = addresses.map(|address| {
        let bound =
            TcpListener::bind(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
        bound.map_err(|cause| Error::Listen { address, cause })
    });
    Ok([first?.0.to_string(), second?.0.to_string()])
}

#[cfg(test)]
mod tests {
    #[test]
    fn stat_fields_are_counted_from_the_end_of_the_name() {
        let stat = "42 (odd) name) S 7 42 42 0 -1 4194560 100 0 0 0 250 31 9 9 20 0 1";
        assert_eq!(super::parse_stat(stat), Some((7, 281)));
    }
}

//! How to reach a cluster: its URL and, if it is secured, a CA and an administrator's password.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Uri;

pub struct Access {
    pub url: Uri,
    /// Without one, an `https` cluster is verified against the system's roots.
    pub ca_file: Option<PathBuf>,
    /// The value of `Authorization`.
    pub login: Option<String>,
}

impl Access {
    /// From the variables that `tests/real/run` sets and `tests/real/node access` prints.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let url = variable("REAL_URL").expect("REAL_URL is not set: use tests/real/run");
        let login = variable("REAL_USER").map(|user| {
            basic(&user, &variable("REAL_PASSWORD").expect("REAL_PASSWORD is not set"))
        });
        let url = url.parse().unwrap_or_else(|_| panic!("{url} is not a URL"));
        Self { url, ca_file: variable("REAL_CA_FILE").map(PathBuf::from), login }
    }

    pub fn has_tls(&self) -> bool {
        self.url.scheme_str() == Some("https")
    }

    pub fn addr(&self) -> SocketAddr {
        let addrs = self.url.authority().and_then(|it| it.as_str().to_socket_addrs().ok());
        // `localhost` may resolve to ::1 first, where a node often does not listen.
        let addr = addrs.and_then(|addrs| addrs.min_by_key(SocketAddr::is_ipv6));
        addr.unwrap_or_else(|| panic!("{} has no resolvable HOST:PORT", self.url))
    }
}

/// The value of `Authorization` for a user.
pub fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
}

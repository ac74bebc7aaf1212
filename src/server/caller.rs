//! Who is making a bulk request, and where it leads.

use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::request::Parts;
use http::{HeaderMap, HeaderName};

use super::Proxy;
use crate::bulk::{Call, Route, Shape, is_signed};
use crate::engine::Client;

const CLIENT_HEADER: HeaderName = HeaderName::from_static("x-bulkweir-client");
const MAX_NAME_CHARS: usize = 200;

pub(super) struct Caller {
    pub client: Arc<Client>,
    /// `None` if the request has to be forwarded as it came, whatever its body holds.
    pub route: Option<Arc<Route>>,
    pub shape: Shape,
}

/// A connection mostly repeats one URL and one set of headers, so they are worked out once.
pub(super) struct Callers {
    peer: IpAddr,
    last: Option<Arc<Caller>>,
    last_head: Box<[u8]>,
}

impl Callers {
    pub fn new(peer: IpAddr) -> Self {
        Self { peer, last: None, last_head: Box::default() }
    }

    /// `None` if it is not a bulk request.
    pub fn of_bulk(&mut self, head: &Parts, proxy: &Proxy) -> Option<Arc<Caller>> {
        if !head.uri.path().contains("/_bulk") {
            return None;
        }
        let matters = |name: &HeaderName| {
            [USER_AGENT, CLIENT_HEADER].contains(name) || !proxy.harmless.contains(name)
        };
        let headers = || head.headers.iter().filter(|(name, _)| matters(name));
        let line = [head.method.as_str(), head.uri.path(), head.uri.query().unwrap_or("")]
            .map(str::as_bytes);
        let parts = || {
            line.into_iter()
                .chain(headers().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]))
        };
        let rest = parts()
            .try_fold(&*self.last_head, |rest, part| rest.strip_prefix(part)?.strip_prefix(b"\n"));
        if rest != Some(&[]) {
            self.last = self.identify(head, proxy).map(Arc::new);
            self.last_head = parts().flat_map(|part| [part, b"\n"]).flatten().copied().collect();
        }
        self.last.clone()
    }

    fn identify(&self, head: &Parts, proxy: &Proxy) -> Option<Caller> {
        let (route, shape) = match Call::read(&head.method, &head.uri) {
            Call::Other => return None,
            Call::Bulk(endpoint, shape) if !is_signed(&head.headers) => {
                (Route::new(endpoint, &head.headers, &proxy.harmless), shape)
            }
            Call::Bulk(..) | Call::Unusual => (None, Shape::default()),
        };
        let agent =
            text(&head.headers, &USER_AGENT).unwrap_or_else(|| unnamed_agent(&head.headers).into());
        let name = text(&head.headers, &CLIENT_HEADER)
            .or_else(|| user_or_key_id(&head.headers))
            .unwrap_or_else(|| format!("{} {agent}", self.peer));
        let client = Client::new(name.trim_end(), proxy.profiles.of(&agent));
        let route = route.map(Arc::new).inspect(|route| proxy.splits.note(client.key, route));
        Some(Caller { client: Arc::new(client), route, shape })
    }
}

/// rsyslog sends no User-Agent, but it is alone in combining that with this content type.
fn unnamed_agent(headers: &HeaderMap) -> &'static str {
    let is_rsyslog =
        headers.get(CONTENT_TYPE).is_some_and(|it| it == "application/json; charset=utf-8");
    if is_rsyslog { "rsyslog" } else { "" }
}

fn text(headers: &HeaderMap, name: &HeaderName) -> Option<String> {
    shortened(headers.get(name)?.as_bytes())
}

fn shortened(bytes: &[u8]) -> Option<String> {
    (!bytes.is_empty())
        .then(|| String::from_utf8_lossy(bytes).chars().take(MAX_NAME_CHARS).collect())
}

/// Both schemes encode `name:secret`.
fn user_or_key_id(headers: &HeaderMap) -> Option<String> {
    let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if !["basic", "apikey"].iter().any(|known| scheme.eq_ignore_ascii_case(known)) {
        return None;
    }
    let decoded = STANDARD.decode(encoded.trim()).ok()?;
    let colon = memchr::memchr(b':', &decoded)?;
    // With no password, the name is the secret.
    shortened(&decoded[..colon]).filter(|_| colon + 1 < decoded.len())
}

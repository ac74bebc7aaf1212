//! Works out a request's client, credentials and route from its head.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::request::Parts;
use http::{HeaderMap, HeaderName};

use super::proxy::Proxy;
use crate::bulk::{CallKind, Digest, Route, Shape, Single, is_signed};
use crate::client::{Client, MAX_NAME_CHARS};
use crate::config::Rules;

const CLIENT_HEADER: HeaderName = HeaderName::from_static("x-bulkweir-client");
const RUN_AS_HEADERS: [&str; 2] = ["es-security-runas-user", "opendistro_security_impersonate_as"];

/// The far end of a connection.
pub struct Peer {
    pub ip: IpAddr,
    pub is_half_closed: Arc<AtomicBool>,
}

pub(super) struct Caller {
    pub is_writing: bool,
    pub client: Arc<Client>,
    /// `None` if the request has to be forwarded as it came, whatever its body holds.
    pub route: Option<Arc<Route>>,
    pub shape: Shape,
    pub credentials: Digest,
    pub rules: Arc<Rules>,
}

/// Caches a connection's latest [`Caller`], since it mostly repeats one URL and one set of headers.
pub(super) struct Callers {
    peer: Peer,
    last: Option<Arc<Caller>>,
    last_head: Box<[u8]>,
}

impl Callers {
    pub fn new(peer: Peer) -> Self {
        Self { peer, last: None, last_head: Box::default() }
    }

    pub fn of(&mut self, head: &Parts, single: Option<&Single>, proxy: &Proxy) -> Arc<Caller> {
        let line = match single {
            Some(single) => [head.method.as_str(), &single.index, &single.bulk_query],
            None if !head.uri.path().contains("/_bulk") => ["", "", ""],
            None => [head.method.as_str(), head.uri.path(), head.uri.query().unwrap_or("")],
        };
        let rules = proxy.ingest.rules.load();
        let matters = |name: &HeaderName| {
            [USER_AGENT, CLIENT_HEADER].contains(name) || !rules.harmless.contains(name)
        };
        let headers = || head.headers.iter().filter(|(name, _)| matters(name));
        let parts = || {
            line.into_iter()
                .map(str::as_bytes)
                .chain(headers().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]))
        };
        let rest = parts()
            .try_fold(&*self.last_head, |rest, part| rest.strip_prefix(part)?.strip_prefix(b"\n"));
        let is_current = |last: &Arc<Caller>| rest == Some(&[]) && Arc::ptr_eq(&last.rules, &rules);
        if let Some(last) = self.last.clone().filter(is_current) {
            return last;
        }
        self.last_head = parts().flat_map(|part| [part, b"\n"]).flatten().copied().collect();
        let caller = self.identify(head, single, &rules);
        if let Some(route) = &caller.route {
            proxy.header_churn.note(caller.client.key, route);
        }
        if let Some(spool) = &proxy.spool {
            spool.note_caller(&caller.client, &head.headers);
        }
        self.last.insert(caller.into()).clone()
    }

    fn identify(&self, head: &Parts, single: Option<&Single>, rules: &Arc<Rules>) -> Caller {
        let (headers, harmless) = (&head.headers, &rules.harmless);
        let mut is_writing = true;
        let (route, shape) = match single.map(|it| (it.op, it.endpoint())) {
            Some((op, Some((endpoint, shape)))) => {
                (Route::for_single(op, endpoint, headers, harmless), shape)
            }
            Some((_, None)) => Default::default(),
            None => match CallKind::read(&head.method, &head.uri) {
                CallKind::Bulk(endpoint, shape) => (Route::new(endpoint, headers, harmless), shape),
                CallKind::Unusual => Default::default(),
                CallKind::Other => {
                    is_writing = false;
                    Default::default()
                }
            },
        };
        let route = route.filter(|_| !is_signed(headers)).map(Arc::new);
        let agent = text(headers, &USER_AGENT).unwrap_or_else(|| unnamed_agent(headers).into());
        let user = user_or_key_id(headers);
        let name = text(headers, &CLIENT_HEADER)
            .or(user.clone())
            .unwrap_or_else(|| format!("{} {agent}", self.peer.ip));
        let mut client = Client::new(name.trim_end(), rules.profile(&agent));
        if let Some(user) = &user {
            let acts_for = RUN_AS_HEADERS.iter().find_map(|name| headers.get(*name));
            client = client.with_user(user, acts_for.map_or(&[], |it| it.as_bytes()));
        }
        client.is_half_closed = Some(self.peer.is_half_closed.clone());
        let credentials =
            route.as_ref().map_or_else(|| harmless.credentials(headers), |it| it.credentials);
        Caller {
            is_writing,
            client: Arc::new(client),
            route,
            shape,
            credentials,
            rules: rules.clone(),
        }
    }
}

/// rsyslog sends no User-Agent, and is the only known client to do so with this content type.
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

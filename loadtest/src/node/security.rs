//! The roles that shippers usually have, and what each may call.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderValue, Method};

use super::failure::Failure;
use super::{Action, Flavour, Op, Settings};
use crate::message::{Reply, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    /// `logstash_writer` with the privileges for ILM.
    LogstashIlm,
    /// `logstash_writer` without them.
    Logstash,
    LogstashApiKey,
    /// May only `create`.
    Filebeat,
    /// Filebeat that may also read pipelines, as its modules need.
    FilebeatModules,
    /// One of Elastic Agent's API keys, which may only `create` and `monitor`.
    Fleet,
    /// May read its indices' metadata and the pipelines, but may not `monitor`.
    Viewer,
    /// May only write.
    Writer,
}

#[derive(Clone, Copy)]
enum Privilege {
    Anyone,
    Monitor,
    ViewIndex,
    Templates,
    ReadPipelines,
    /// Policies, and the first index behind a rollover alias.
    Lifecycle,
    Everything,
}

impl Role {
    pub const SHIPPERS: [Self; 4] =
        [Self::LogstashIlm, Self::Logstash, Self::LogstashApiKey, Self::Filebeat];

    pub fn user(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::LogstashIlm => "logstash_ilm",
            Self::Logstash => "logstash",
            Self::LogstashApiKey => "logstash_key",
            Self::Filebeat => "filebeat",
            Self::FilebeatModules => "filebeat_modules",
            Self::Fleet => "fleet",
            Self::Viewer => "viewer",
            Self::Writer => "writer",
        }
    }

    /// The `Authorization` value that selects this role. Every password is `simulated`.
    pub fn authorization(self) -> String {
        let scheme = if self == Self::LogstashApiKey { "ApiKey" } else { "Basic" };
        format!("{scheme} {}", STANDARD.encode(format!("{}:simulated", self.user())))
    }

    /// One of any number of keys for [`Self::Fleet`].
    pub fn fleet_key(number: usize) -> String {
        format!("ApiKey {}", STANDARD.encode(format!("fleet{number}:simulated")))
    }

    fn of(authorization: &str) -> Option<Self> {
        let key = authorization.strip_prefix("ApiKey ").and_then(|key| STANDARD.decode(key).ok());
        if key.is_some_and(|key| key.starts_with(b"fleet") && key.ends_with(b":simulated")) {
            return Some(Self::Fleet);
        }
        let others = [Self::Admin, Self::FilebeatModules, Self::Fleet, Self::Viewer, Self::Writer];
        Self::SHIPPERS.into_iter().chain(others).find(|role| authorization == role.authorization())
    }

    fn has(self, privilege: Privilege) -> bool {
        self == Self::Admin
            || match privilege {
                Privilege::Anyone => true,
                Privilege::Monitor => !matches!(self, Self::Viewer | Self::Writer),
                Privilege::ViewIndex => {
                    matches!(self, Self::LogstashIlm | Self::LogstashApiKey | Self::Viewer)
                }
                Privilege::Templates => matches!(self, Self::LogstashIlm | Self::Logstash),
                Privilege::ReadPipelines => matches!(self, Self::FilebeatModules | Self::Viewer),
                Privilege::Lifecycle => self == Self::LogstashIlm,
                Privilege::Everything => false,
            }
    }

    pub(super) fn may_write(self, action: &Action, flavour: Flavour) -> Result<(), Failure> {
        // OpenSearch has one permission for index and create.
        let creates =
            action.op == Op::Create || (action.op == Op::Index && flavour == Flavour::OpenSearch);
        if creates || !matches!(self, Self::Filebeat | Self::FilebeatModules | Self::Fleet) {
            return Ok(());
        }
        Err(self.forbidden(&format!("indices:data/write/{}", action.op.name()), flavour))
    }

    fn forbidden(self, action: &str, flavour: Flavour) -> Failure {
        let user = self.user();
        let reason = match flavour {
            Flavour::Elasticsearch if self == Self::LogstashApiKey => {
                format!("action [{action}] is unauthorized for API key id [{user}] of user [admin]")
            }
            Flavour::Elasticsearch => {
                format!(
                    "action [{action}] is unauthorized for user [{user}] with effective roles [{user}_writer]"
                )
            }
            Flavour::OpenSearch => {
                format!(
                    "no permissions for [{action}] and User [name={user}, backend_roles=[], requestedTenant=null]"
                )
            }
        };
        Failure::new(403, "security_exception", reason)
    }
}

/// The caller's role, or the 401 or 403 that it gets.
pub(super) fn admit(request: &Request, settings: &Settings) -> Result<Role, Box<Reply>> {
    if !settings.security {
        return Ok(Role::Admin);
    }
    let Some(role) = request.header("authorization").and_then(Role::of) else {
        return Err(Box::new(unauthenticated(request, settings.flavour)));
    };
    let (privilege, action) = needed(request);
    if role.has(privilege) {
        Ok(role)
    } else {
        Err(Box::new(role.forbidden(action, settings.flavour).reply()))
    }
}

fn needed(request: &Request) -> (Privilege, &'static str) {
    let segments = request.segments();
    let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
    let reads = matches!(request.method, Method::GET | Method::HEAD);
    match segments[..] {
        [] | ["_cluster" | "_license" | "_nodes" | "_tasks", ..] => {
            (Privilege::Monitor, "cluster:monitor/main")
        }
        [.., "_bulk"] => (Privilege::Anyone, "indices:data/write/bulk"),
        [_, "_doc" | "_create" | "_update", ..] if !reads => {
            (Privilege::Anyone, "indices:data/write/index")
        }
        ["_ingest", ..] if reads => (Privilege::ReadPipelines, "cluster:admin/ingest/pipeline/get"),
        ["_index_template", "_simulate_index", _] => {
            (Privilege::Templates, "indices:admin/index_template/simulate_index")
        }
        ["_index_template" | "_component_template" | "_template", ..] => (
            Privilege::Templates,
            if reads {
                "indices:admin/index_template/get"
            } else {
                "indices:admin/index_template/put"
            },
        ),
        ["_ilm", ..] => (Privilege::Lifecycle, "cluster:admin/ilm/*"),
        [_] if request.method == Method::PUT => (Privilege::Lifecycle, "indices:admin/create"),
        ["_stats", ..] => (Privilege::ViewIndex, "indices:monitor/stats"),
        ["_resolve", ..] => (Privilege::ViewIndex, "indices:admin/resolve/index"),
        ["_data_stream", ..] if reads => (Privilege::ViewIndex, "indices:admin/data_stream/get"),
        [_, "_settings", ..] if reads => (Privilege::ViewIndex, "indices:monitor/settings/get"),
        [_, "_search_shards"] => (Privilege::ViewIndex, "indices:admin/shards/search_shards"),
        ["_mget"] => (Privilege::Everything, "indices:data/read/mget"),
        [_] | [_, "_alias" | "_mapping"] | ["_alias", _] if reads => {
            (Privilege::ViewIndex, "indices:admin/get")
        }
        [_, "_search" | "_count" | "_doc", ..] => {
            (Privilege::Everything, "indices:data/read/search")
        }
        _ => (Privilege::Everything, "indices:admin/*"),
    }
}

fn unauthenticated(request: &Request, flavour: Flavour) -> Reply {
    let (mut reply, challenge) = match flavour {
        Flavour::OpenSearch => {
            let mut reply = Reply::new(401, "Unauthorized");
            reply
                .headers
                .insert("content-type", HeaderValue::from_static("text/plain; charset=UTF-8"));
            (reply, r#"Basic realm="OpenSearch Security""#)
        }
        Flavour::Elasticsearch => {
            let challenge = r#"Basic realm="security", charset="UTF-8""#;
            let problem = match request.header("authorization") {
                None => "missing authentication credentials",
                Some(_) => "unable to authenticate with provided credentials",
            };
            let failure = Failure::new(
                401,
                "security_exception",
                format!("{problem} for REST request [{}]", request.target),
            )
            .with("header", serde_json::json!({"WWW-Authenticate": [challenge, "ApiKey"]}));
            (failure.reply(), challenge)
        }
    };
    reply.headers.insert("www-authenticate", HeaderValue::from_static(challenge));
    reply
}

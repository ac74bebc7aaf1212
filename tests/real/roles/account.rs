//! Users and API keys with the privileges that the shippers' manuals tell operators to grant.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use strum::{EnumIter, EnumString, IntoStaticStr};
use tokio::sync::Mutex;

use crate::access::basic;
use crate::cluster::{Cluster, unique_name};
use crate::support::Request;

const PASSWORD: &str = "Stream-of-2-Salmon";

/// Held during each change. OpenSearch keeps all users in one document, so two would conflict.
static CHANGES: Mutex<()> = Mutex::const_new(());

#[derive(Clone, Copy, Debug, EnumIter, EnumString, Eq, Hash, IntoStaticStr, PartialEq)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    /// Elastic's `logstash_writer`, without the privileges for index lifecycle management.
    LogstashWriter,
    /// Elastic's role for publishing with Filebeat.
    FilebeatWriter,
    /// The API key that Fleet gives an agent.
    FleetKey,
    /// The `logstash` role that OpenSearch ships. It covers every name that has `beat` in it.
    OpensearchLogstash,
    /// An OpenSearch role that may index, but not update or delete.
    OpensearchIndexer,
}

impl Role {
    /// The security plugin that has this role.
    pub fn needs(self) -> &'static [&'static str] {
        match self {
            Self::LogstashWriter | Self::FilebeatWriter | Self::FleetKey => &["x-pack-security"],
            Self::OpensearchLogstash | Self::OpensearchIndexer => &["opensearch-security"],
        }
    }
}

pub struct Account {
    pub name: String,
    /// The value of `Authorization`.
    pub login: String,
    /// The calls that remove it.
    removal: Vec<Request>,
}

impl Account {
    /// Makes an account that has `role` on the names that start with `prefix`.
    pub async fn create(cluster: Cluster, role: Role, prefix: &str) -> Self {
        let name = unique_name("user");
        let mut account = Self { login: basic(&name, PASSWORD), name, removal: Vec::new() };
        let pattern = format!("{prefix}*");
        let elastic = |on_cluster: &[&str], on_indices: &[&str]| json!({"cluster": on_cluster, "indices": [{"names": [pattern], "privileges": on_indices}]});
        let appends = ["auto_configure", "create_doc"];
        match role {
            Role::LogstashWriter => {
                let writes = ["write", "create", "create_index"];
                let role = elastic(&["manage_index_templates", "monitor"], &writes);
                account.add_elastic_user(cluster, &role).await;
            }
            Role::FilebeatWriter => {
                let role = elastic(&["monitor", "read_ilm", "read_pipeline"], &appends);
                account.add_elastic_user(cluster, &role).await;
            }
            Role::FleetKey => account.add_api_key(cluster, &elastic(&["monitor"], &appends)).await,
            Role::OpensearchLogstash => {
                assert!(prefix.contains("beat"), "the role does not cover {prefix}");
                account.add_opensearch_user(cluster, "logstash").await;
            }
            Role::OpensearchIndexer => {
                let actions = [
                    "create_index",
                    "indices:admin/mapping/*put",
                    "indices:data/write/bulk*",
                    "indices:data/write/index",
                ];
                let role = json!({
                    "cluster_permissions": ["cluster_monitor", "indices:data/write/bulk"],
                    "index_permissions": [{"index_patterns": [pattern], "allowed_actions": actions}],
                });
                account.put(cluster, "/_plugins/_security/api/roles", &role).await;
                account.add_opensearch_user(cluster, &account.name.clone()).await;
            }
        }
        account
    }

    pub fn log_in(&self, request: Request) -> Request {
        request.header("Authorization", &self.login)
    }

    /// The same user or key, with another secret.
    pub fn wrong_login(&self) -> String {
        let (scheme, encoded) = self.login.split_once(' ').unwrap();
        let plain = String::from_utf8(STANDARD.decode(encoded).unwrap()).unwrap();
        let (id, secret) = plain.split_once(':').unwrap();
        format!("{scheme} {}", STANDARD.encode(format!("{id}:{}", "x".repeat(secret.len()))))
    }

    pub async fn remove(self, cluster: Cluster) {
        let _turn = CHANGES.lock().await;
        for request in self.removal.into_iter().rev() {
            cluster.call(request).await;
        }
    }

    async fn add_elastic_user(&mut self, cluster: Cluster, role: &Value) {
        self.put(cluster, "/_security/role", role).await;
        let user = json!({"password": PASSWORD, "roles": [self.name]});
        self.put(cluster, "/_security/user", &user).await;
    }

    async fn add_api_key(&mut self, cluster: Cluster, role: &Value) {
        let call = |method| Request::new(method, "/_security/api_key");
        let wanted = json!({"name": self.name, "role_descriptors": {"agent": role}});
        let key = cluster.call(call("POST").json(&wanted)).await;
        self.login = format!("ApiKey {}", key["encoded"].as_str().expect("a key"));
        self.removal.push(call("DELETE").json(&json!({"ids": [key["id"]]})));
    }

    async fn add_opensearch_user(&mut self, cluster: Cluster, role: &str) {
        let user = json!({"password": PASSWORD, "opendistro_security_roles": [role]});
        self.put(cluster, "/_plugins/_security/api/internalusers", &user).await;
    }

    async fn put(&mut self, cluster: Cluster, collection: &str, body: &Value) {
        let _turn = CHANGES.lock().await;
        let path = format!("{collection}/{}", self.name);
        cluster.call(Request::new("PUT", &path).json(body)).await;
        self.removal.push(Request::new("DELETE", path));
    }
}

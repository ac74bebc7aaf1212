//! The calls that take no time and no place in the queue: all but clients' writes.

use serde_json::{Value, json};

use super::bulk::{Bulk, States};
use super::catalog::Catalog;
use super::failure::Failure;
use super::pool::Pool;
use super::single::{self, Single};
use super::templates::{Kind, matches};
use super::{CLUSTER_NAME, Flavour, Role, Settings, lookups, monitor, search};
use crate::message::{Reply, Request};

pub(super) fn call(
    catalog: &mut Catalog,
    states: &States,
    pool: &Pool,
    settings: &Settings,
    role: Role,
    request: &Request,
) -> Reply {
    let reply = Call { catalog, states, pool, settings, role, request }
        .route()
        .unwrap_or_else(|failure| failure.reply());
    let is_change = Single::of(request).is_none() && reply.body.starts_with(b"{\"acknowledged\"");
    catalog.version += u64::from(is_change);
    reply
}

pub(super) fn ok(body: Value) -> Reply {
    Reply::new(200, body.to_string())
}

fn acknowledged() -> Reply {
    ok(json!({"acknowledged": true}))
}

struct Call<'a> {
    catalog: &'a mut Catalog,
    states: &'a States,
    pool: &'a Pool,
    settings: &'a Settings,
    role: Role,
    request: &'a Request,
}

impl Call<'_> {
    fn route(&mut self) -> Result<Reply, Failure> {
        if let Some(single) = Single::of(self.request) {
            return self.write_one(&single);
        }
        let segments = self.request.segments();
        let path: Vec<&str> = segments.iter().map(String::as_str).collect();
        let method = match self.request.method.as_str() {
            "HEAD" => "GET",
            method => method,
        };
        match path[..] {
            ["_cluster" | "_nodes" | "_stats" | "_tasks" | "_template", ..]
            | [_, "_search_shards"]
                if self.settings.serverless =>
            {
                let reason = "it exists but is not available when running in serverless mode";
                Err(Failure::new(410, "api_not_available_exception", reason))
            }
            ["_index_template", "_simulate_index", name] => {
                Ok(ok(lookups::simulate(self.catalog, name)))
            }
            ["_index_template", ref name @ ..] => self.stored(Kind::Index, method, name),
            ["_component_template", ref name @ ..] => self.stored(Kind::Component, method, name),
            ["_template", ref name @ ..] => self.stored(Kind::Legacy, method, name),
            ["_ingest", "pipeline", ref name @ ..] => self.stored(Kind::Pipeline, method, name),
            ["_ilm", "policy", ref name @ ..]
                if self.settings.flavour == Flavour::Elasticsearch =>
            {
                self.stored(Kind::Policy, method, name)
            }
            [name, ref rest @ ..] if !name.starts_with('_') || name == "_all" => {
                self.on_index(method, name, rest)
            }
            _ => self.on_cluster(method, &path),
        }
    }

    fn on_cluster(&mut self, method: &str, path: &[&str]) -> Result<Reply, Failure> {
        let flavour = self.settings.flavour;
        Ok(match (method, path) {
            ("GET", []) => ok(lookups::root(self.settings)),
            ("GET", ["_license"]) if flavour == Flavour::Elasticsearch => {
                ok(json!({"license": {"status": "active", "type": "basic"}}))
            }
            ("GET", ["_nodes", "http"] | ["_nodes", "_all", "http"]) => {
                ok(lookups::nodes(self.settings))
            }
            ("GET", ["_nodes", "stats", ..]) => ok(monitor::thread_pools(self.pool, self.settings)),
            ("GET", ["_stats", ..]) => ok(monitor::indexing(self.catalog)),
            ("GET", ["_tasks"]) => ok(monitor::tasks(self.request.param("group_by").as_deref())),
            ("GET", ["_cluster", "health", ..]) => ok(
                json!({"cluster_name": CLUSTER_NAME, "status": "green", "timed_out": false, "number_of_nodes": 1}),
            ),
            ("GET", ["_cluster", "state", "version"]) => {
                self.catalog.version += u64::from(self.settings.busy);
                let (uuid, version) = (self.settings.cluster_uuid, self.catalog.version);
                ok(json!({"cluster_name": CLUSTER_NAME, "cluster_uuid": uuid, "version": version}))
            }
            ("GET", ["_cluster", "state"] | ["_cluster", "state", _]) => {
                ok(lookups::state(self.catalog, None, flavour))
            }
            ("GET", ["_cluster", "state", "routing_table", name]) => {
                ok(super::primaries::routing_table(self.catalog, name))
            }
            ("GET", ["_nodes", "_local", "stats", ..]) => {
                ok(super::primaries::node_time(self.catalog))
            }
            ("GET", ["_cluster", "state", _, name]) => {
                if self.request.param("ignore_unavailable").as_deref() == Some("false") {
                    self.catalog.existing(name)?;
                }
                ok(lookups::state(self.catalog, Some(name), flavour))
            }
            ("GET", ["_resolve", "index", name]) => {
                ok(lookups::resolve(self.catalog, name, flavour)?)
            }
            ("GET", ["_data_stream"]) => ok(lookups::streams(self.catalog, "*", flavour)?),
            ("GET", ["_data_stream", name]) => ok(lookups::streams(self.catalog, name, flavour)?),
            ("PUT", ["_data_stream", name]) => self.create_stream(name)?,
            ("DELETE", ["_data_stream", name]) => {
                self.catalog.delete(name).map(|()| acknowledged())?
            }
            ("GET", ["_alias", name]) => self.on_index("GET", name, &["_alias"])?,
            ("GET" | "POST", ["_mget"]) => ok(search::get_many(self.catalog, &self.body()?)),
            ("POST", ["_aliases"]) => self.change_aliases(&self.body()?["actions"])?,
            ("GET" | "POST", ["_search", "scroll"]) => {
                search::next_page(self.catalog, &self.body()?)?
            }
            ("DELETE", ["_search", "scroll"]) => ok(json!({"succeeded": true, "num_freed": 1})),
            ("GET" | "POST", [call @ ("_refresh" | "_count" | "_search")]) => {
                self.on_index(method, "*", &[call])?
            }
            _ => self.no_handler(),
        })
    }

    fn on_index(&mut self, method: &str, name: &str, path: &[&str]) -> Result<Reply, Failure> {
        let flat = self.request.param("flat_settings").is_some_and(|value| value != "false");
        let describe = |parts: &[&str]| {
            lookups::describe(self.catalog, name, parts, flat, self.settings).map(ok)
        };
        Ok(match (method, path) {
            ("GET", []) => describe(&["aliases", "mappings", "settings", "data_stream"])?,
            ("GET", ["_settings", ..]) => describe(&["settings"])?,
            ("GET", ["_mapping"]) => describe(&["mappings"])?,
            ("GET", ["_alias"]) => describe(&["aliases"])?,
            ("PUT", []) => {
                let index = self.catalog.create_index(name, &self.body()?, self.settings)?;
                ok(json!({"acknowledged": true, "shards_acknowledged": true, "index": &*index}))
            }
            ("DELETE", []) => self.catalog.delete(name).map(|()| acknowledged())?,
            ("PUT", ["_settings"]) => self.change_settings(name)?,
            ("PUT" | "POST", ["_alias", alias]) => {
                let flag = &self.body()?["is_write_index"];
                self.change_aliases(
                    &json!([{"add": {"index": name, "alias": alias, "is_write_index": flag}}]),
                )?
            }
            ("POST", ["_rollover"]) if self.request.param("lazy").is_some() => {
                self.catalog.lazy_rollovers.insert(name.into());
                acknowledged()
            }
            ("POST", ["_rollover"]) => {
                let [old, new] = self.catalog.roll_over(name, self.settings)?;
                ok(json!({"acknowledged": true, "shards_acknowledged": true, "old_index": &*old,
                    "new_index": &*new, "rolled_over": true, "dry_run": false, "conditions": {}}))
            }
            ("GET" | "POST", ["_search_shards"]) => ok(lookups::search_shards(
                self.catalog,
                name,
                self.request.param("routing").as_deref(),
            )?),
            ("GET" | "POST", ["_refresh"]) => {
                ok(json!({"_shards": search::shards(&self.catalog.existing(name)?)}))
            }
            ("GET" | "POST", ["_count"]) => search::count(self.catalog, name, &self.body()?)?,
            ("GET" | "POST", ["_search"]) => {
                search::first_page(self.catalog, name, self.request, &self.body()?)?
            }
            ("GET", ["_doc", id]) => {
                search::get(self.catalog, name, id, self.request.param("routing").as_deref())?
            }
            (_, ["_doc"]) => {
                let target = &self.request.target;
                let error = format!(
                    "Incorrect HTTP method for uri [{target}] and method [{method}], allowed: [POST]"
                );
                Reply::new(405, json!({"error": error, "status": 405}).to_string())
            }
            _ => self.no_handler(),
        })
    }

    /// Templates, pipelines and lifecycle policies.
    fn stored(&mut self, kind: Kind, method: &str, name: &[&str]) -> Result<Reply, Failure> {
        let missing = |name| {
            Failure::new(404, "resource_not_found_exception", format!("[{name}] is missing"))
        };
        Ok(match (method, name) {
            ("GET", [] | [_]) => {
                let found = self.catalog.library.list(kind, name.first().unwrap_or(&"*"));
                let status = if found.is_empty() && (kind == Kind::Pipeline || !name.is_empty()) {
                    404
                } else {
                    200
                };
                let listed = |key: &str| {
                    let entries: Vec<_> =
                        found.iter().map(|(name, body)| json!({"name": name, key: body})).collect();
                    json!({format!("{key}s"): entries})
                };
                let body = match kind {
                    Kind::Index => listed("index_template"),
                    Kind::Component => listed("component_template"),
                    Kind::Legacy | Kind::Pipeline | Kind::Policy => found.into(),
                };
                Reply::new(status, body.to_string())
            }
            ("PUT" | "POST", [name]) => {
                self.catalog.library.put(kind, name, self.body()?);
                acknowledged()
            }
            ("DELETE", [name]) => self
                .catalog
                .library
                .remove(kind, name)
                .then(acknowledged)
                .ok_or_else(|| missing(name))?,
            _ => self.no_handler(),
        })
    }

    fn create_stream(&mut self, name: &str) -> Result<Reply, Failure> {
        if self.catalog.streams.contains_key(name) {
            return Err(Failure::new(
                400,
                "resource_already_exists_exception",
                format!("data_stream [{name}] already exists"),
            ));
        }
        if !self.catalog.library.makes_stream(name) {
            return Err(Failure::argument(format!(
                "no matching index template found for data stream [{name}]"
            )));
        }
        self.catalog.add_backing_index(name, self.settings).map(|_| acknowledged())
    }

    fn change_settings(&mut self, name: &str) -> Result<Reply, Failure> {
        let body = self.body()?;
        let names: Vec<_> =
            self.catalog.existing(name)?.iter().map(|index| index.name.clone()).collect();
        for index in self.catalog.indices.values_mut().filter(|index| names.contains(&index.name)) {
            index.definition.add_settings("", body.get("settings").unwrap_or(&body));
        }
        Ok(acknowledged())
    }

    fn change_aliases(&mut self, actions: &Value) -> Result<Reply, Failure> {
        for action in actions.as_array().into_iter().flatten() {
            let change = action.get("add").unwrap_or(&action["remove"]);
            let (Some(name), Some(alias)) = (change["index"].as_str(), change["alias"].as_str())
            else {
                return Err(Failure::argument(
                    "an alias action is [add] or [remove], with [index] and [alias]",
                ));
            };
            self.catalog.existing(name)?;
            for index in
                self.catalog.indices.values_mut().filter(|index| matches(name, &index.name))
            {
                let aliases = &mut index.definition.aliases;
                match (action.get("add"), change["is_write_index"].as_bool()) {
                    (None, _) => aliases.remove(alias),
                    (Some(_), None) => aliases.insert(alias.into(), json!({})),
                    (Some(_), Some(flag)) => {
                        aliases.insert(alias.into(), json!({"is_write_index": flag}))
                    }
                };
            }
        }
        Ok(acknowledged())
    }

    /// Only the model's own `call` gets here. A client's write goes through the queue.
    fn write_one(&mut self, single: &Single) -> Result<Reply, Failure> {
        let mut bulk = Bulk::new(vec![single.action(self.request, &self.request.body)?]);
        for share in bulk.place(self.catalog, self.states, self.role, self.settings)? {
            bulk.write(&share, self.catalog, self.settings);
        }
        Ok(single::reply(&bulk.items[0]))
    }

    fn body(&self) -> Result<Value, Failure> {
        if self.request.body.trim_ascii().is_empty() {
            return Ok(json!({}));
        }
        serde_json::from_slice(&self.request.body)
            .map_err(|error| Failure::new(400, "json_parse_exception", error.to_string()))
    }

    fn no_handler(&self) -> Reply {
        let Request { target, method, .. } = self.request;
        Reply::new(
            400,
            json!({"error": format!("no handler found for uri [{target}] and method [{method}]")})
                .to_string(),
        )
    }
}

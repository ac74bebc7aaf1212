//! The calls that describe the cluster and its indices, in the servers' shapes.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::catalog::{Catalog, EPOCH_MILLIS, date_math};
use super::failure::Failure;
use super::index::Index;
use super::templates::{Kind, matches};
use super::{CLUSTER_NAME, Flavour, Settings};

pub(super) const CLUSTER_UUID: &str = "c2ltdWxhdGVkLWNsdXN0ZQ";
pub(super) const NODE_ID: &str = "c2ltdWxhdGVkLW5vZGUtMQ";
const SHOWN_ON_SERVERLESS: [&str; 4] =
    ["index.default_pipeline", "index.final_pipeline", "index.mode", "index.routing_path"];

pub(super) fn root(&Settings { flavour, cluster_uuid, .. }: &Settings) -> Value {
    let (version, tagline) = match flavour {
        Flavour::Elasticsearch => {
            (json!({"number": "9.1.0", "build_flavor": "default"}), "You Know, for Search")
        }
        Flavour::OpenSearch => (
            json!({"number": "3.5.0", "distribution": "opensearch"}),
            "The OpenSearch Project: https://opensearch.org/",
        ),
    };
    json!({"name": "simulated", "cluster_name": CLUSTER_NAME, "cluster_uuid": cluster_uuid,
        "version": version, "tagline": tagline})
}

/// `_nodes/http`, which sniffing clients read.
pub(super) fn nodes(settings: &Settings) -> Value {
    let (address, ip) = (settings.publish_address, settings.publish_address.ip());
    let roles = match settings.flavour {
        Flavour::Elasticsearch => ["data", "ingest", "master"],
        Flavour::OpenSearch => ["cluster_manager", "data", "ingest"],
    };
    let node = json!({"name": "simulated", "transport_address": format!("{ip}:9300"), "host": ip,
        "ip": ip, "version": root(settings)["version"]["number"], "roles": roles,
        "http": {"bound_address": [address], "publish_address": address,
            "max_content_length_in_bytes": settings.max_content_length}});
    json!({"_nodes": {"total": 1, "successful": 1, "failed": 0}, "cluster_name": CLUSTER_NAME,
        "nodes": {NODE_ID: node}})
}

/// `_cluster/state/metadata`. Naming indices leaves out templates and pipelines.
pub(super) fn state(catalog: &Catalog, name: Option<&str>, flavour: Flavour) -> Value {
    let indices = catalog.expand(name.unwrap_or("*"));
    let described: Map<_, _> =
        indices.iter().map(|index| (index.name.to_string(), index_state(index))).collect();
    let mut metadata = json!({"cluster_uuid": CLUSTER_UUID, "cluster_uuid_committed": true, "templates": {},
        "indices": described, "index-graveyard": {"tombstones": []}});
    // Only Elasticsearch adds the data streams of the named indices.
    let streams: Map<_, _> = indices
        .iter()
        .filter_map(|index| {
            index.stream.as_ref().filter(|_| name.is_none() || flavour == Flavour::Elasticsearch)
        })
        .map(|name| (name.clone(), stream(catalog, name)))
        .collect();
    if !streams.is_empty() {
        metadata["data_stream"] = json!({"data_stream": streams});
    }
    if name.is_none() {
        let all = |kind| catalog.library.list(kind, "*");
        metadata["templates"] = all(Kind::Legacy).into();
        for (key, entries) in
            [("index_template", all(Kind::Index)), ("component_template", all(Kind::Component))]
        {
            if !entries.is_empty() {
                metadata[key] = json!({key: entries});
            }
        }
        let pipelines: Vec<_> = all(Kind::Pipeline)
            .iter()
            .map(|(id, config)| json!({"id": id, "config": config}))
            .collect();
        if !pipelines.is_empty() {
            metadata["ingest"] = json!({"pipeline": pipelines});
        }
    }
    json!({"cluster_name": CLUSTER_NAME, "cluster_uuid": CLUSTER_UUID, "metadata": metadata})
}

fn index_state(index: &Index) -> Value {
    let definition = &index.definition;
    let mappings = if definition.mappings.is_empty() {
        json!({})
    } else {
        json!({"_doc": definition.mappings})
    };
    let rollover_info = match &index.rolled_over {
        Some(name) => json!({name: {"met_conditions": {}, "time": EPOCH_MILLIS}}),
        None => json!({}),
    };
    let terms: Map<_, _> =
        (0..index.shards.len()).map(|shard| (shard.to_string(), 1.into())).collect();
    // The state lists aliases by name only, so it does not say which index takes their writes.
    json!({"version": 1, "routing_num_shards": index.routing_shards, "state": "open",
        "settings": definition.nested_settings(), "mappings": mappings,
        "aliases": definition.aliases.keys().collect::<Vec<_>>(), "primary_terms": terms,
        "rollover_info": rollover_info, "system": false})
}

fn stream(catalog: &Catalog, name: &str) -> Value {
    let backing = catalog.streams.get(name).map(Vec::as_slice).unwrap_or_default();
    let indices = backing.iter().filter_map(|name| catalog.indices.get(name));
    let indices: Vec<_> = indices
        .map(|index| json!({"index_name": &*index.name, "index_uuid": index.uuid}))
        .collect();
    json!({"name": name, "timestamp_field": {"name": "@timestamp"}, "indices": indices, "generation": backing.len(),
        "rollover_on_write": catalog.lazy_rollovers.contains(name)})
}

/// `_data_stream`.
pub(super) fn streams(
    catalog: &Catalog,
    pattern: &str,
    flavour: Flavour,
) -> Result<Value, Failure> {
    let describe = |name: &String| {
        let mut stream = stream(catalog, name);
        stream["status"] = "GREEN".into();
        stream["template"] =
            catalog.library.template_for(name).map(|(template, _)| template).into();
        if flavour == Flavour::Elasticsearch {
            let definition = catalog.library.definition_for(name);
            stream["failure_store"] = json!({"enabled": definition.failure_store});
            stream["index_mode"] =
                definition.settings.get("index.mode").cloned().unwrap_or("standard".into());
        }
        stream
    };
    let found: Vec<_> =
        catalog.streams.keys().filter(|name| matches(pattern, name)).map(describe).collect();
    if found.is_empty() && !pattern.contains('*') {
        return Err(Failure::no_index(pattern));
    }
    Ok(json!({"data_streams": found}))
}

/// `_resolve/index`. A missing name is an error only on Elasticsearch.
pub(super) fn resolve(
    catalog: &Catalog,
    pattern: &str,
    flavour: Flavour,
) -> Result<Value, Failure> {
    if flavour == Flavour::Elasticsearch {
        catalog.existing(pattern)?;
    }
    let pattern = &date_math(pattern);
    let mut indices = Vec::new();
    let mut aliases: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for index in catalog.indices.values() {
        let names: Vec<_> = index.definition.aliases.keys().collect();
        for alias in names.iter().filter(|alias| matches(pattern, alias)) {
            aliases.entry(alias).or_default().push(&index.name);
        }
        if matches(pattern, &index.name) {
            let mut entry = json!({"name": &*index.name, "attributes": ["open"]});
            if !names.is_empty() {
                entry["aliases"] = json!(names);
            }
            if let Some(stream) = &index.stream {
                entry["data_stream"] = json!(stream);
            }
            indices.push(entry);
        }
    }
    let aliases: Vec<_> =
        aliases.iter().map(|(name, indices)| json!({"name": name, "indices": indices})).collect();
    let streams =
        catalog.streams.iter().filter(|(name, _)| matches(pattern, name)).map(|(name, backing)| {
            let backing: Vec<&str> = backing.iter().map(|name| &**name).collect();
            json!({"name": name, "backing_indices": backing, "timestamp_field": "@timestamp"})
        });
    Ok(json!({"indices": indices, "aliases": aliases, "data_streams": streams.collect::<Vec<_>>()}))
}

/// `GET /{name}` and the calls that return some of its `parts`.
pub(super) fn describe(
    catalog: &Catalog,
    name: &str,
    parts: &[&str],
    flat: bool,
    node: &Settings,
) -> Result<Value, Failure> {
    let entry = |index: &&Index| {
        let mut definition = index.definition.clone();
        if node.serverless {
            definition.settings.retain(|name, _| SHOWN_ON_SERVERLESS.contains(&&**name));
        }
        let settings =
            if flat { definition.settings.clone().into() } else { definition.nested_settings() };
        let all = json!({"aliases": definition.aliases, "mappings": definition.mappings,
            "settings": settings, "data_stream": index.stream});
        let shown = parts.iter().map(|&part| (part, all[part].clone()));
        (index.name.to_string(), shown.filter(|(_, it)| !it.is_null()).collect::<Value>())
    };
    Ok(catalog.existing(name)?.iter().map(entry).collect())
}

/// `_search_shards`.
pub(super) fn search_shards(
    catalog: &Catalog,
    name: &str,
    routing: Option<&str>,
) -> Result<Value, Failure> {
    let (mut indices, mut shards) = (Map::new(), Vec::new());
    for index in catalog.existing(name)? {
        indices.insert(index.name.to_string(), json!({}));
        let wanted = |shard: &u32| {
            routing.is_none_or(|keys| keys.split(',').any(|key| index.shard_of(key) == *shard))
        };
        shards.extend((0..index.shards.len() as u32).filter(wanted).map(|shard| {
            json!([{"state": "STARTED", "primary": true, "node": NODE_ID, "relocating_node": null,
                "shard": shard, "index": &*index.name}])
        }));
    }
    Ok(json!({"nodes": {NODE_ID: {"name": "simulated"}}, "indices": indices, "shards": shards}))
}

/// `_index_template/_simulate_index`, which knows nothing of legacy templates.
pub(super) fn simulate(catalog: &Catalog, name: &str) -> Value {
    if catalog.library.template_for(name).is_none() {
        return json!({});
    }
    let definition = catalog.library.definition_for(name);
    let mut template =
        json!({"settings": definition.nested_settings(), "aliases": definition.aliases});
    if !definition.mappings.is_empty() {
        template["mappings"] = definition.mappings.into();
    }
    if definition.failure_store {
        template["data_stream_options"] = json!({"failure_store": {"enabled": true}});
    }
    json!({"template": template, "overlapping": []})
}

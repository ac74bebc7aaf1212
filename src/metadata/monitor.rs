//! Asks the cluster what it is doing.

use std::time::Duration;

use http::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::IntoStaticStr;

use super::api::{Api, Miss, encode};
use crate::targets::UnprotectedReason;

pub const QUEUES: &str = "/_nodes/stats/thread_pool?timeout=5s&filter_path=nodes.*.name,\
    nodes.*.thread_pool.write,nodes.*.thread_pool.write_coordination,nodes.*.thread_pool.search";
pub const WRITES: &str = "/_stats/indexing?filter_path=_all.primaries.indexing";
pub const TASKS: &str = "/_tasks?actions=*byquery,*reindex&detailed&group_by=none&timeout=5s";
/// The counts that add up to the documents which a by-query task has handled.
pub const HANDLED: [&str; 5] = ["created", "updated", "deleted", "noops", "version_conflicts"];

#[derive(Clone, Debug, Serialize)]
pub struct NodeLoad {
    pub name: String,
    pub write: Pool,
    /// Where Elasticsearch 9.1 and later parse bulks and run pipelines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_coordination: Option<Pool>,
    pub search: Pool,
}

impl NodeLoad {
    /// The pools that this node has, by name.
    pub fn pools(&self) -> impl Iterator<Item = (&'static str, Pool)> {
        let coordination = self.write_coordination.map(|pool| ("write_coordination", pool));
        [("write", self.write), ("search", self.search)].into_iter().chain(coordination)
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Pool {
    pub threads: u64,
    pub active: u64,
    pub queue: u64,
    pub rejected: u64,
}

#[derive(Clone, Copy, Debug, Eq, IntoStaticStr, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TaskKind {
    UpdateByQuery,
    DeleteByQuery,
    Reindex,
}

/// A by-query task, with its slices added up.
#[derive(Clone, Debug)]
pub struct Listed {
    pub id: String,
    pub kind: TaskKind,
    /// The indices that it writes to, with commas between them.
    pub indices: Box<str>,
    /// Documents per second. `None` if it is not throttled.
    pub rate: Option<f64>,
    /// How many of its slices are running, if it has any.
    pub slices: Option<usize>,
    pub done: u64,
    pub total: u64,
    pub age: Duration,
}

pub struct Listing {
    pub tasks: Vec<Listed>,
    /// False if some node did not answer.
    pub is_complete: bool,
}

/// What to log after the `cause` for which one of these calls was refused.
pub fn remedy(cause: &UnprotectedReason) -> &'static str {
    match cause {
        UnprotectedReason::NotOffered(_) => "",
        _ => "; that needs credentials for the proxy, with the privilege `monitor`",
    }
}

pub async fn node_loads(api: Api<'_>) -> Result<Vec<NodeLoad>, Miss> {
    const WHAT: &str = "the nodes' statistics";
    Ok(read_node_loads(&api.get(QUEUES, WHAT).await?).ok_or(UnprotectedReason::Unreadable(WHAT))?)
}

/// The writes that the primaries of the existing indices have taken.
pub async fn writes_so_far(api: Api<'_>) -> Result<u64, Miss> {
    Ok(read_writes(&api.get(WRITES, "the indices' statistics").await?))
}

/// The aliases and refresh intervals of `indices`, as a part of the cluster state.
pub async fn refresh_state<T: DeserializeOwned + Default + Send + 'static>(
    api: Api<'_>,
    indices: &str,
) -> Result<T, Miss> {
    let path = format!(
        "/_cluster/state/metadata/{}?filter_path=metadata.indices.*.state,\
         metadata.indices.*.aliases,metadata.indices.*.settings.index.refresh_interval",
        encode(indices)
    );
    api.read(&path, "the cluster state").await
}

pub async fn list_tasks(api: Api<'_>) -> Result<Listing, Miss> {
    const WHAT: &str = "the tasks";
    Ok(read_listing(&api.get(TASKS, WHAT).await?).ok_or(UnprotectedReason::Unreadable(WHAT))?)
}

pub async fn rethrottle(api: Api<'_>, kind: TaskKind, id: &str, rate: f64) -> Result<(), Miss> {
    let (kind, id) = (<&str>::from(kind), encode(id));
    let path = format!("/_{kind}/{id}/_rethrottle?requests_per_second={rate}");
    api.call(Method::POST, &path, "a task's throttle").await.map(drop)
}

/// Reads the reply to [`QUEUES`]. `None` for a shape that is not known.
pub fn read_node_loads(stats: &Value) -> Option<Vec<NodeLoad>> {
    let load = |(id, node): (&String, &Value)| {
        let pool = |name: &str| Pool::deserialize(&node["thread_pool"][name]).ok();
        let name = node["name"].as_str().unwrap_or(id).into();
        NodeLoad {
            name,
            write: pool("write").unwrap_or_default(),
            write_coordination: pool("write_coordination"),
            search: pool("search").unwrap_or_default(),
        }
    };
    Some(stats["nodes"].as_object()?.iter().map(load).collect())
}

/// Reads the reply to [`WRITES`].
pub fn read_writes(stats: &Value) -> u64 {
    sum_counts(&stats["_all"]["primaries"]["indexing"], &["index_total", "delete_total"])
}

/// Adds up the named counts, saturating. Skips a member that is not a count.
fn sum_counts(object: &Value, names: &[&str]) -> u64 {
    names.iter().filter_map(|name| object[name].as_u64()).fold(0, u64::saturating_add)
}

/// Reads the reply to [`TASKS`]. `None` for a shape that is not known.
pub fn read_listing(list: &Value) -> Option<Listing> {
    let is_complete = list.get("node_failures").is_none() && list.get("task_failures").is_none();
    Some(Listing { tasks: read_tasks(list["tasks"].as_array()?), is_complete })
}

fn read_tasks(all: &[Value]) -> Vec<Listed> {
    let id_of =
        |task: &Value| format!("{}:{}", task["node"].as_str().unwrap_or_default(), task["id"]);
    let ids: foldhash::HashSet<String> = all.iter().map(id_of).collect();
    let mut slices: foldhash::HashMap<&str, Vec<&Value>> = Default::default();
    let mut roots = Vec::new();
    for task in all {
        match task["parent_task_id"].as_str().filter(|parent| ids.contains(*parent)) {
            Some(parent) => slices.entry(parent).or_default().push(task),
            None => roots.push(task),
        }
    }
    let read = |task: &Value| {
        let id = id_of(task);
        read_task(task, slices.get(&*id).map_or(&[], |slices| slices), id.clone())
    };
    roots.into_iter().filter_map(read).collect()
}

/// A parent's status has only the slices that have finished.
fn read_task(task: &Value, slices: &[&Value], id: String) -> Option<Listed> {
    let kind = match task["action"].as_str()?.strip_prefix("indices:data/write/")? {
        "update/byquery" => TaskKind::UpdateByQuery,
        "delete/byquery" => TaskKind::DeleteByQuery,
        "reindex" => TaskKind::Reindex,
        _ => return None,
    };
    // The rest of a description can quote a script or a remote host's user.
    let description = task["description"].as_str().unwrap_or_default();
    let indices = match kind {
        TaskKind::Reindex => description.rsplit_once(" to ["),
        _ => description.split_once('['),
    };
    let indices = indices.and_then(|(_, rest)| rest.split_once(']')).map_or("_all", |it| it.0);
    let sum = |names: &[&str]| {
        let statuses = slices.iter().chain([&task]).map(|task| &task["status"]);
        statuses.map(|status| sum_counts(status, names)).fold(0, u64::saturating_add)
    };
    let working = if slices.is_empty() { &[task] } else { slices };
    let rate =
        |task: &&Value| task["status"]["requests_per_second"].as_f64().filter(|rate| *rate > 0.0);
    Some(Listed {
        id,
        kind,
        indices: indices.replace(", ", ",").into(),
        rate: working.iter().map(rate).sum(),
        slices: (task["status"].get("slices").is_some() || !slices.is_empty())
            .then_some(slices.len()),
        done: sum(&HANDLED),
        total: sum(&["total"]),
        age: Duration::from_nanos(task["running_time_in_nanos"].as_u64().unwrap_or(0)),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sums_stop_at_the_largest_number() {
        let indexing = json!({"index_total": u64::MAX, "delete_total": 1});
        assert_eq!(read_writes(&json!({"_all": {"primaries": {"indexing": indexing}}})), u64::MAX);

        let status = json!({"created": u64::MAX, "updated": 1, "total": u64::MAX});
        let task = json!({"action": "indices:data/write/reindex", "status": status});
        let listed = read_task(&task, &[&task], String::new()).unwrap();
        assert_eq!((listed.done, listed.total), (u64::MAX, u64::MAX));
    }
}

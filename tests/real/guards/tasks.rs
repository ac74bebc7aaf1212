//! By-query tasks as the node lists them.

use std::time::Duration;

use serde_json::Value;

use crate::cluster::Cluster;
use crate::support::{Request, eventually};

/// The node is shared, and would notice being asked a hundred times a second.
pub const GLANCE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Task {
    pub id: String,
    /// Documents a second, over all slices. Negative without a throttle.
    pub rate: f64,
    pub slices: usize,
}

/// The tasks on `index`, without their slices.
pub async fn running(index: &str) -> Vec<Task> {
    let list = Request::get("/_tasks?actions=*byquery,*reindex&detailed&group_by=none");
    let list = Cluster::shared().call(list).await;
    let all = list["tasks"].as_array().expect("a list of tasks");
    let rate = |task: &Value| task["status"]["requests_per_second"].as_f64().unwrap_or_default();
    let describe = |task: &Value| {
        let id = format!("{}:{}", task["node"].as_str().unwrap(), task["id"]);
        let slices: Vec<_> = all.iter().filter(|it| it["parent_task_id"] == *id).collect();
        let rate =
            if slices.is_empty() { rate(task) } else { slices.iter().copied().map(rate).sum() };
        Task { id, rate, slices: slices.len() }
    };
    all.iter()
        .filter(|task| task["parent_task_id"].is_null())
        .filter(|task| task["description"].to_string().contains(index))
        .map(describe)
        .collect()
}

pub async fn until(what: &str, index: &str, reached: impl Fn(&[Task]) -> bool) {
    eventually(what, async || {
        tokio::time::sleep(GLANCE).await;
        reached(&running(index).await)
    })
    .await;
}

pub async fn cancel(id: &str) {
    Cluster::shared().call(Request::new("POST", format!("/_tasks/{id}/_cancel"))).await;
}

/// Ends the tasks on `index`, and deletes it.
pub async fn clear(index: &str) {
    for task in running(index).await {
        cancel(&task.id).await;
    }
    until("the cancelled tasks have ended", index, <[Task]>::is_empty).await;
    Cluster::shared().delete(index).await;
}

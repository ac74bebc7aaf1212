//! What `/status` shows about by-query tasks.

use serde::Serialize;

#[derive(Serialize)]
pub struct TasksStatus {
    pub waiting: usize,
    pub running: Vec<TaskStatus>,
}

#[derive(Serialize)]
pub struct TaskStatus {
    pub id: Option<String>,
    pub kind: &'static str,
    pub indices: Vec<String>,
    /// `None` if it was not started through this process.
    pub client: Option<Box<str>>,
    pub guarded: bool,
    pub rate: Option<f64>,
    pub done: u64,
    pub total: u64,
    pub seconds: u64,
}

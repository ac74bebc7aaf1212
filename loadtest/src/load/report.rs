use std::fmt;

use serde::Serialize;

use crate::shipper::Errors;

/// Counts are of documents unless named otherwise.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub simulated: bool,
    pub seconds: f64,
    pub documents_per_second: f64,
    /// Not counting retries.
    pub requests: u64,
    pub acknowledged: u64,
    /// Refused, and known not to be written.
    pub failed: u64,
    /// Never acknowledged, but possibly written.
    pub unknown: u64,
    /// What the node holds, if it was asked.
    pub stored: Option<u64>,
    /// From a request's first attempt to the end of its last.
    pub latency_ms: Latency,
    /// Of the watched process, per acknowledged document.
    pub cpu_micros_per_document: Option<f64>,
    pub errors: Errors,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Report {
    /// Says so if the node's count contradicts what clients were told, or nothing got through.
    pub fn problem(&self) -> Option<String> {
        let Self { acknowledged, unknown, .. } = *self;
        match self.stored {
            Some(stored) if !(acknowledged..=acknowledged + unknown).contains(&stored) => {
                Some(format!(
                    "the node holds {stored} documents, but {acknowledged} were acknowledged and {unknown} are unknown"
                ))
            }
            _ => (acknowledged == 0).then(|| "no document was acknowledged".to_owned()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, documents_per_second, requests, acknowledged, failed, unknown, .. } =
            self;
        let Latency { p50, p90, p99, max } = self.latency_ms;
        let label = if self.simulated { " (simulated)" } else { "" };
        let stored = self.stored.map_or("not checked".into(), |stored| stored.to_string());
        writeln!(
            out,
            "throughput  {documents_per_second:.0} documents/s{label}, {requests} requests in {seconds:.1} s"
        )?;
        writeln!(
            out,
            "latency     p50 {p50:.1} ms, p90 {p90:.1} ms, p99 {p99:.1} ms, max {max:.1} ms"
        )?;
        writeln!(
            out,
            "documents   {acknowledged} acknowledged, {failed} failed, {unknown} unknown; stored: {stored}"
        )?;
        if let Some(micros) = self.cpu_micros_per_document {
            writeln!(out, "cpu         {micros:.2} µs per document")?;
        }
        self.errors
            .iter()
            .try_for_each(|(error, count)| writeln!(out, "error       {count} × {error}"))
    }
}

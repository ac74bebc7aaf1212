use std::fmt;
use std::ops::RangeInclusive;

use serde::Serialize;

use crate::load::Figures;

/// One run of a scenario.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub scenario: String,
    pub simulated: bool,
    /// Of the loads that write, or of the searches if none does.
    #[serde(flatten)]
    pub total: Figures,
    pub loads: Vec<Figures>,
    /// What the node holds, if it was asked.
    pub stored: Option<u64>,
    /// How long the refresh and the count took. Behind a spool, that includes the rest of the delivery.
    pub counting_seconds: f64,
    /// What it may hold, going by its answers.
    pub expected: RangeInclusive<u64>,
    /// Of the watched process, per acknowledged document.
    pub cpu_micros_per_document: Option<f64>,
}

impl Report {
    /// Says so if the node's count contradicts what clients were told, or nothing got through.
    pub fn problem(&self) -> Option<String> {
        let (least, most) = self.expected.clone().into_inner();
        if let Some(stored) = self.stored.filter(|stored| !self.expected.contains(stored)) {
            let expected =
                if least == most { least.to_string() } else { format!("{least} to {most}") };
            return Some(format!(
                "the node holds {stored} documents, but its answers imply {expected}"
            ));
        }
        let idle = self.loads.iter().find(|load| load.acknowledged == 0)?;
        Some(format!("nothing was acknowledged to {}", idle.title))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = if self.simulated { " (simulated node)" } else { "" };
        writeln!(out, "{}{label}", self.scenario)?;
        self.loads.iter().try_for_each(|load| load.fmt(out))?;
        if let Some(micros) = self.cpu_micros_per_document {
            writeln!(out, "cpu: {micros:.2} µs per document")?;
        }
        match self.stored {
            Some(stored) => writeln!(out, "stored: {stored} documents"),
            None => writeln!(out, "stored: not checked"),
        }
    }
}

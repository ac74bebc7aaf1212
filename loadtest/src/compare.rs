//! One load, direct and through a proxy in turn.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::Error;
use crate::client::Endpoint;
use crate::load::{Load, Report};
use crate::shipper::{Errors, add_errors};

pub struct Side {
    pub endpoint: Endpoint,
    /// The process whose CPU time is reported.
    pub pid: Option<u32>,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub simulated: bool,
    pub writers: usize,
    pub batch: usize,
    pub shards: u32,
    pub direct: Medians,
    pub proxied: Medians,
    /// Proxied over direct.
    pub throughput_ratio: f64,
    pub cpu_ratio: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct Medians {
    pub documents_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub cpu_micros_per_document: Option<f64>,
    /// Summed over the runs.
    pub errors: Errors,
    pub runs: Vec<Report>,
}

/// Warms both sides up, then gives each `rounds` runs, every one on a fresh index.
pub async fn compare(
    load: &Load,
    direct: &Side,
    proxy: &Side,
    rounds: usize,
    warm_up: Duration,
) -> Result<Comparison, Error> {
    let sides = [direct, proxy];
    if !warm_up.is_zero() {
        let warm_up = Load { duration: warm_up, count: None, verify: false, ..load.clone() };
        for side in sides {
            warm_up.run(&side.endpoint, side.pid).await?;
        }
    }
    let mut runs = [Vec::new(), Vec::new()];
    for _ in 0..rounds.max(1) {
        for (side, runs) in sides.iter().zip(&mut runs) {
            runs.push(load.run(&side.endpoint, side.pid).await?);
            if load.stop.is_cancelled() {
                return Err(Error::Process("interrupted".into()));
            }
        }
    }
    let simulated = runs.iter().flatten().any(|run| run.simulated);
    let [direct, proxied] = runs.map(Medians::of);
    let cpu = proxied.cpu_micros_per_document.zip(direct.cpu_micros_per_document);
    Ok(Comparison {
        simulated,
        writers: load.writers,
        batch: load.batch,
        shards: load.index.shards,
        throughput_ratio: proxied.documents_per_second / direct.documents_per_second,
        cpu_ratio: cpu.map(|(proxied, direct)| proxied / direct),
        direct,
        proxied,
    })
}

impl Comparison {
    /// The first [`Report::problem`] of any run.
    pub fn problem(&self) -> Option<String> {
        self.sides().into_iter().find_map(|(name, side)| {
            side.runs.iter().find_map(Report::problem).map(|problem| format!("{name}: {problem}"))
        })
    }

    fn sides(&self) -> [(&str, &Medians); 2] {
        [("direct", &self.direct), ("proxied", &self.proxied)]
    }
}

impl Medians {
    fn of(runs: Vec<Report>) -> Self {
        let of =
            |figure: fn(&Report) -> Option<f64>| median(runs.iter().filter_map(figure).collect());
        let mut errors = Errors::new();
        runs.iter().for_each(|run| add_errors(&mut errors, run.errors.clone()));
        Self {
            documents_per_second: of(|run| Some(run.documents_per_second)).unwrap_or_default(),
            p50_ms: of(|run| Some(run.latency_ms.p50)).unwrap_or_default(),
            p99_ms: of(|run| Some(run.latency_ms.p99)).unwrap_or_default(),
            cpu_micros_per_document: of(|run| run.cpu_micros_per_document),
            errors,
            runs,
        }
    }
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { writers, batch, shards, throughput_ratio, .. } = self;
        let label = if self.simulated { " (simulated node)" } else { "" };
        let runs = match self.direct.runs.len() {
            1 => "one run each".to_owned(),
            runs => format!("medians of {runs} runs"),
        };
        writeln!(out, "{writers} writers × {batch} per request, {shards} shards, {runs}{label}")?;
        writeln!(out, "           documents/s    p50 ms    p99 ms  CPU µs/doc    errors")?;
        let figure = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.2}"));
        for (name, side) in self.sides() {
            let Medians { documents_per_second: rate, p50_ms, p99_ms, .. } = side;
            let (cpu, errors) =
                (figure(side.cpu_micros_per_document), side.errors.values().sum::<u64>());
            writeln!(
                out,
                "  {name:<8}{rate:>12.0}{p50_ms:>10.1}{p99_ms:>10.1}{cpu:>12}{errors:>10}"
            )?;
        }
        writeln!(out, "  ratio   {throughput_ratio:>12.2}{:>32}", figure(self.cpu_ratio))?;
        for (name, side) in self.sides() {
            side.errors
                .iter()
                .try_for_each(|(error, count)| writeln!(out, "  {name}: {count} × {error}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn median_of_odd_even_and_none() {
        assert_eq!(super::median(vec![9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(super::median(vec![9.0, 1.0, 2.0, 4.0]), Some(3.0));
        assert_eq!(super::median(vec![]), None);
    }
}

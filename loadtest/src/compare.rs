//! One scenario, direct and through a proxy in turn.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::Error;
use crate::load::{Figures, Load};
use crate::scenario::{Control, Report, Scenario, Side};
use crate::shipper::{Errors, add_errors};

const SIDES: [&str; 2] = ["direct", "proxied"];

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub scenario: String,
    pub simulated: bool,
    pub direct: Medians,
    pub proxied: Medians,
    /// Proxied over direct.
    pub throughput_ratio: f64,
    pub cpu_ratio: Option<f64>,
}

/// The runs of one side.
#[derive(Debug, Serialize)]
pub struct Medians {
    #[serde(flatten)]
    pub total: Row,
    pub loads: Vec<Row>,
    pub cpu_micros_per_document: Option<f64>,
    pub runs: Vec<Report>,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub documents_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    /// Summed over the runs, as are the errors.
    pub unsent: u64,
    pub errors: Errors,
}

/// Warms both sides up, then gives each `rounds` runs, every one on fresh indices.
pub async fn compare(
    scenario: &Scenario,
    sides: [&Side; 2],
    rounds: usize,
    warm_up: Duration,
    control: &Control,
) -> Result<Comparison, Error> {
    let run = async |scenario: &Scenario, side: usize, stage: &str| {
        control.progress.set_prefix(format!("{stage}, {:<7}", SIDES[side]));
        let report = scenario.run(sides[side], control).await?;
        match control.stop.is_cancelled() {
            true => Err(Error::Interrupted),
            false => Ok(report),
        }
    };
    if !warm_up.is_zero() {
        let shorten = |load: &Load| Load { duration: warm_up, count: None, ..load.clone() };
        let loads = scenario.loads.iter().map(shorten).collect();
        let warm_up = Scenario { loads, verify: false, ..scenario.clone() };
        for side in 0..sides.len() {
            run(&warm_up, side, "warm-up").await?;
        }
    }
    let (rounds, mut runs) = (rounds.max(1), [Vec::new(), Vec::new()]);
    for round in 1..=rounds {
        for (side, runs) in runs.iter_mut().enumerate() {
            runs.push(run(scenario, side, &format!("run {round} of {rounds}")).await?);
        }
    }
    let simulated = runs.iter().flatten().any(|run| run.simulated);
    let [direct, proxied] = runs.map(Medians::of);
    let cpu = proxied.cpu_micros_per_document.zip(direct.cpu_micros_per_document);
    Ok(Comparison {
        scenario: scenario.title(),
        simulated,
        throughput_ratio: proxied.total.documents_per_second / direct.total.documents_per_second,
        cpu_ratio: cpu.map(|(proxied, direct)| proxied / direct),
        direct,
        proxied,
    })
}

impl Comparison {
    /// The first [`Report::problem`] of any run.
    pub fn problem(&self) -> Option<String> {
        self.sides().find_map(|(name, side)| {
            side.runs.iter().find_map(Report::problem).map(|problem| format!("{name}: {problem}"))
        })
    }

    fn sides(&self) -> impl Iterator<Item = (&str, &Medians)> {
        SIDES.into_iter().zip([&self.direct, &self.proxied])
    }

    fn write_load(&self, out: &mut fmt::Formatter<'_>, number: usize) -> fmt::Result {
        let Figures { title, unit, .. } = &self.direct.runs[0].loads[number];
        writeln!(out, "{title}\n{unit:>20}/s    p50 ms    p99 ms    errors")?;
        for (name, side) in self.sides() {
            let Row { documents_per_second: rate, p50_ms, p99_ms, errors, .. } =
                &side.loads[number];
            let errors: u64 = errors.values().sum();
            writeln!(out, "  {name:<8}{rate:>12.0}{p50_ms:>10.2}{p99_ms:>10.2}{errors:>10}")?;
        }
        let rate = |side: &Medians| side.loads[number].documents_per_second;
        writeln!(out, "  ratio   {:>12.2}", rate(&self.proxied) / rate(&self.direct))?;
        for (name, side) in self.sides() {
            side.loads[number]
                .remarks()
                .try_for_each(|remark| writeln!(out, "  {name}: {remark}"))?;
        }
        Ok(())
    }
}

impl Medians {
    /// There must be a run, and all must be of one scenario.
    pub fn of(runs: Vec<Report>) -> Self {
        let load = |number| Row::of(runs.iter().map(|run| &run.loads[number]).collect());
        Self {
            total: Row::of(runs.iter().map(|run| &run.total).collect()),
            loads: (0..runs[0].loads.len()).map(load).collect(),
            cpu_micros_per_document: median(
                runs.iter().filter_map(|run| run.cpu_micros_per_document).collect(),
            ),
            runs,
        }
    }

    pub fn method(&self) -> String {
        match self.runs.len() {
            1 => "one run".to_owned(),
            runs => format!("medians of {runs} runs"),
        }
    }
}

impl Row {
    fn of(runs: Vec<&Figures>) -> Self {
        let of = |figure: fn(&Figures) -> f64| {
            median(runs.iter().copied().map(figure).collect()).unwrap_or_default()
        };
        let mut errors = Errors::new();
        runs.iter().for_each(|run| add_errors(&mut errors, run.errors.clone()));
        Self {
            documents_per_second: of(|run| run.documents_per_second),
            p50_ms: of(|run| run.latency_ms.p50),
            p99_ms: of(|run| run.latency_ms.p99),
            unsent: runs.iter().map(|run| run.unsent).sum(),
            errors,
        }
    }

    /// What went wrong, a line for each kind.
    pub(crate) fn remarks(&self) -> impl Iterator<Item = String> {
        let unsent =
            (self.unsent > 0).then(|| format!("{} fell due and were never sent", self.unsent));
        self.errors.iter().map(|(error, count)| format!("{count} × {error}")).chain(unsent)
    }
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = if self.simulated { " (simulated node)" } else { "" };
        writeln!(out, "{}; {} on each side{label}", self.scenario, self.direct.method())?;
        (0..self.direct.loads.len()).try_for_each(|number| self.write_load(out, number))?;
        let cpu =
            self.sides().filter_map(|(name, side)| Some((name, side.cpu_micros_per_document?)));
        let cpu = cpu.chain(self.cpu_ratio.map(|ratio| ("ratio", ratio)));
        let cpu: Vec<_> = cpu.map(|(name, figure)| format!("{name} {figure:.2}")).collect();
        if !cpu.is_empty() {
            writeln!(out, "CPU µs per document: {}", cpu.join(", "))?;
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

//! A report as one HTML file, with no scripts and nothing to fetch.

mod plot;

use std::fmt::{self, Write};
use std::time::SystemTime;

use self::plot::{Axis, Line, Plot};
use crate::compare::{Medians, Row};
use crate::load::Figures;
use crate::scenario::Scenario;

/// The runs against one URL. A page has one or two.
pub struct Column<'a> {
    pub name: &'static str,
    pub url: &'a str,
    pub medians: &'a Medians,
}

pub fn page(scenario: &Scenario, columns: &[Column]) -> String {
    let mut out = String::new();
    write_page(&mut out, scenario, columns).expect("writing to memory");
    out
}

/// For everything that came from the user or the cluster.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn write_page(out: &mut String, scenario: &Scenario, columns: &[Column]) -> fmt::Result {
    let simulated = columns.iter().flat_map(|column| &column.medians.runs).any(|run| run.simulated);
    let title = escape(&scenario.title()) + if simulated { " (simulated)" } else { "" };
    let (style, description) = (include_str!("style.css"), escape(&scenario.description));
    let (version, time) =
        (env!("CARGO_PKG_VERSION"), humantime::format_rfc3339_seconds(SystemTime::now()));
    writeln!(
        out,
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{style}</style>
<h1>{title}</h1><p>{description}</p>
<p class="note">bulkweir-loadtest {version}, {time}; {}</p>"#,
        columns[0].medians.method()
    )?;
    if simulated {
        writeln!(
            out,
            r#"<p class="warning">These figures come from a simulated node, not a real cluster.</p>"#
        )?;
    }
    columns.iter().enumerate().try_for_each(|(side, column)| write_side(out, side, column))?;
    for (number, load) in scenario.loads.iter().enumerate() {
        let method = match load.rate {
            Some(_) => "Open loop: latency counts from when a request was due.",
            None => {
                "Closed loop: each writer waits for its answer, so a slow cluster is offered less."
            }
        };
        writeln!(out, r#"<h2>{}</h2><p class="note">{method}</p>"#, escape(&load.title()))?;
        let unit = columns[0].medians.runs[0].loads[number].unit;
        write_table(out, columns, number, unit)?;
        write_plots(out, columns, number, unit)?;
    }
    writeln!(out, "</html>")
}

fn write_side(
    out: &mut String,
    side: usize,
    Column { name, url, medians }: &Column,
) -> fmt::Result {
    write!(out, r#"<p><b class="side{side}">{name}</b> {}. "#, escape(url))?;
    if let Some(micros) = medians.cpu_micros_per_document {
        write!(out, "{micros:.2} µs of CPU per document. ")?;
    }
    match medians.runs.iter().find_map(|run| run.problem()) {
        Some(problem) => writeln!(out, r#"</p><p class="warning">{}</p>"#, escape(&problem)),
        None if medians.runs[0].stored.is_none() => {
            writeln!(out, "What was stored was not checked.</p>")
        }
        None => writeln!(out, "The count of stored documents agrees with the answers.</p>"),
    }
}

fn write_table(out: &mut String, columns: &[Column], load: usize, unit: &str) -> fmt::Result {
    let rows: Vec<_> =
        columns.iter().map(|column| (column.name, &column.medians.loads[load])).collect();
    writeln!(out, "<table><tr><th><th>{unit}/s<th>p50 ms<th>p99 ms<th>errors")?;
    for (side, (name, row)) in rows.iter().enumerate() {
        let Row { documents_per_second: rate, p50_ms, p99_ms, errors, .. } = row;
        let errors: u64 = errors.values().sum();
        writeln!(
            out,
            r#"<tr><th class="side{side}">{name}<td>{rate:.0}<td>{p50_ms:.2}<td>{p99_ms:.2}<td>{errors}"#
        )?;
    }
    if let [(_, direct), (_, proxied)] = rows[..] {
        let ratio = proxied.documents_per_second / direct.documents_per_second;
        writeln!(out, "<tr><th>ratio<td>{ratio:.2}<td><td><td>")?;
    }
    writeln!(out, "</table><ul>")?;
    for (name, row) in rows {
        row.remarks().try_for_each(|remark| writeln!(out, "<li>{name}: {}", escape(&remark)))?;
    }
    writeln!(out, "</ul>")
}

/// One line for each run.
fn write_plots(out: &mut String, columns: &[Column], load: usize, unit: &str) -> fmt::Result {
    let lines = |points: fn(&Figures) -> Vec<(f64, f64)>| -> Vec<Line> {
        let runs = columns.iter().enumerate().flat_map(|(side, column)| {
            column.medians.runs.iter().map(move |run| (side, &run.loads[load]))
        });
        runs.map(|(side, figures)| Line { side, points: points(figures) }).collect()
    };
    let rates = lines(|figures| {
        let points =
            figures.timeline.iter().map(|moment| (moment.second, moment.documents_per_second));
        // The first stretch starts at zero, which also makes a line of a run that has only one.
        points.clone().take(1).map(|(_, rate)| (0.0, rate)).chain(points).collect()
    });
    let points = rates.iter().flat_map(|line| &line.points);
    let throughput = Plot {
        caption: &format!("Acknowledged {unit}/s, by second of the run"),
        x: Axis::linear(points.clone().map(|point| point.0)),
        y: Axis::linear(points.map(|point| point.1)),
        lines: &rates,
    };

    let latencies = lines(|figures| {
        let point =
            |&(percentile, millis): &(f64, f64)| (nines(percentile), millis.max(0.001).log10());
        figures.percentiles_ms.iter().map(point).collect()
    });
    let latency = Plot {
        caption: "Latency in ms, by percentile of requests",
        x: Axis(
            [0.0, 50.0, 90.0, 99.0, 99.9, 99.99].map(|at| (nines(at), format!("{at}%"))).into(),
        ),
        y: Axis::logarithmic(latencies.iter().flat_map(|line| &line.points).map(|point| point.1)),
        lines: &latencies,
    };
    writeln!(out, r#"<div class="plots">{throughput}{latency}</div>"#)
}

/// Spreads out the tail: 90% is 1, 99% is 2.
fn nines(percentile: f64) -> f64 {
    -(1.0 - percentile / 100.0).log10()
}

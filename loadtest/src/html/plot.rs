//! Line plots as inline SVG.

use std::fmt;

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 250.0;
/// The plotting area's edges; the rest is for labels.
const LEFT: f64 = 62.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 24.0;

/// Labelled positions, ascending. The first and the last are the ends of the axis.
pub(super) struct Axis(pub Vec<(f64, String)>);

impl Axis {
    /// From zero to a round number that covers `values`.
    pub fn linear(values: impl Iterator<Item = f64>) -> Self {
        let most = values.fold(0.0, f64::max);
        let most = if most > 0.0 { most } else { 1.0 };
        let power = 10f64.powf((most / 6.0).log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power);
        let step = steps.find(|step| step * 6.0 >= most).unwrap_or(10.0 * power);
        let ticks = (0..=(most / step).ceil() as u32).map(|tick| f64::from(tick) * step);
        Self(ticks.map(|tick| (tick, label(tick))).collect())
    }

    /// Whole powers of ten around `exponents`.
    pub fn logarithmic(exponents: impl Iterator<Item = f64> + Clone) -> Self {
        let least = exponents.clone().fold(f64::MAX, f64::min).floor() as i32;
        let most = (exponents.fold(f64::MIN, f64::max).ceil() as i32).max(least + 1);
        Self((least..=most).map(|power| (f64::from(power), label(10f64.powi(power)))).collect())
    }

    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let (least, most) = (self.0[0].0, self.0[self.0.len() - 1].0);
        from + (to - from) * (value - least) / (most - least)
    }
}

/// Without the noise that binary fractions bring.
fn label(value: f64) -> String {
    ((value * 1e6).round() / 1e6).to_string()
}

pub(super) struct Line {
    /// Chooses the colour.
    pub side: usize,
    pub points: Vec<(f64, f64)>,
}

pub(super) struct Plot<'a> {
    /// Markup, not the user's text.
    pub caption: &'a str,
    pub x: Axis,
    pub y: Axis,
    pub lines: &'a [Line],
}

impl fmt::Display for Plot<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let x = |value| self.x.place(value, LEFT, RIGHT);
        let y = |value| self.y.place(value, BOTTOM, TOP);
        let caption = self.caption;
        writeln!(out, "<figure><figcaption>{caption}</figcaption>")?;
        writeln!(out, r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{caption}">"#)?;
        for (value, label) in &self.x.0 {
            let (x, below) = (x(*value), BOTTOM + 18.0);
            write!(out, r#"<line x1="{x:.1}" x2="{x:.1}" y1="{TOP}" y2="{BOTTOM}"/>"#)?;
            writeln!(out, r#"<text x="{x:.1}" y="{below}" text-anchor="middle">{label}</text>"#)?;
        }
        for (value, label) in &self.y.0 {
            let (y, beside) = (y(*value), LEFT - 6.0);
            write!(out, r#"<line x1="{LEFT}" x2="{RIGHT}" y1="{y:.1}" y2="{y:.1}"/>"#)?;
            writeln!(
                out,
                r#"<text x="{beside}" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#
            )?;
        }
        for Line { side, points } in self.lines {
            write!(out, r#"<polyline class="side{side}" points=""#)?;
            points
                .iter()
                .try_for_each(|point| write!(out, "{:.1},{:.1} ", x(point.0), y(point.1)))?;
            writeln!(out, r#""/>"#)?;
        }
        writeln!(out, "</svg></figure>")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_end_on_round_numbers() {
        let labels =
            |axis: Axis| axis.0.into_iter().map(|tick| tick.1).collect::<Vec<_>>().join(" ");
        assert_eq!(
            labels(Axis::linear([3.0, 41_500.0].into_iter())),
            "0 10000 20000 30000 40000 50000"
        );
        assert_eq!(labels(Axis::linear([0.35].into_iter())), "0 0.1 0.2 0.3 0.4");
        assert_eq!(labels(Axis::linear([0.0].into_iter())), "0 0.2 0.4 0.6 0.8 1");
        assert_eq!(labels(Axis::logarithmic([-0.5, 1.2].into_iter())), "0.1 1 10 100");
    }
}

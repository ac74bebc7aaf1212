//! The servers' notation for a length of time, as in `timeout=10m` or `refresh_interval: 30s`.

use std::time::Duration;

/// Reads a whole number and its unit. A time too long to hold becomes [`Duration::MAX`], so add
/// the result to a clock only with a checked or saturating call.
///
/// `None` for anything else, among it the `-1` that turns a setting off.
pub fn read_time_value(text: &str) -> Option<Duration> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let count: u64 = digits.parse().ok()?;
    let seconds = |each: u64| count.checked_mul(each).map_or(Duration::MAX, Duration::from_secs);
    Some(match unit.trim() {
        "nanos" => Duration::from_nanos(count),
        "micros" => Duration::from_micros(count),
        "ms" => Duration::from_millis(count),
        "s" => seconds(1),
        "m" => seconds(60),
        "h" => seconds(60 * 60),
        "d" => seconds(24 * 60 * 60),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_is_read_and_nothing_overflows() {
        for (text, time) in [
            ("10m", Some(Duration::from_secs(600))),
            (" 2 H", Some(Duration::from_secs(7200))),
            ("1500micros", Some(Duration::from_micros(1500))),
            ("9223372036854775807d", Some(Duration::MAX)),
            ("-1", None),
            ("10", None),
            ("1.5s", None),
        ] {
            assert_eq!(read_time_value(text), time, "{text}");
        }
    }
}

//! Registers metrics.

use metrics::Counter;

/// Makes a counter, with its line of help on the metrics page.
pub fn counter(name: &'static str, help: &'static str) -> Counter {
    metrics::counter!(description: help, name)
}

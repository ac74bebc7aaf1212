//! The documents of a load, made once and reused.

use std::sync::Arc;

const LEVELS: &[&str] = &["info", "info", "info", "info", "debug", "warn", "error"];
const SERVICES: &[&str] = &["checkout", "search", "catalog", "accounts", "gateway", "billing"];
const METHODS: &[&str] = &["GET", "GET", "GET", "POST", "PUT", "DELETE"];
const RESOURCES: &[&str] = &["orders", "users", "products", "carts", "invoices", "sessions"];
const STATUSES: &[u16] = &[200, 200, 200, 200, 201, 204, 304, 400, 404, 500];
const REMARKS: &[&str] = &[
    "request completed",
    "served from cache",
    "upstream was slow",
    "token refreshed",
    "retried once",
];

/// The size of a document with an empty message, and a little more.
pub(super) const SMALLEST: u64 = 64;

/// Sources without newlines. Never empty, and cheap to clone.
#[derive(Clone, Debug)]
pub(crate) struct Documents {
    sources: Arc<[String]>,
    mean_size: u64,
}

impl FromIterator<String> for Documents {
    fn from_iter<T: IntoIterator<Item = String>>(sources: T) -> Self {
        let sources: Arc<[String]> = sources.into_iter().collect();
        let mean_size = sources.iter().map(String::len).sum::<usize>() / sources.len();
        Self { sources, mean_size: mean_size as u64 }
    }
}

impl Documents {
    /// Web-server log lines of about 250 bytes.
    pub fn logs(count: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        (0..count).map(|number| log_line(number, &mut rng)).collect()
    }

    /// A timestamp and a message of words, `size` bytes in all.
    pub fn of_size(count: usize, size: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        (0..count).map(|number| message(number, size, &mut rng)).collect()
    }

    pub fn len(&self) -> u64 {
        self.sources.len() as u64
    }

    /// In bytes.
    pub fn mean_size(&self) -> u64 {
        self.mean_size
    }

    /// Serials wrap around.
    pub fn source(&self, serial: u64) -> &[u8] {
        self.sources[(serial % self.len()) as usize].as_bytes()
    }
}

fn timestamp(number: usize) -> String {
    let (minute, second, milli) = (number / 6000 % 60, number / 100 % 60, number % 100 * 10);
    format!("2027-01-01T12:{minute:02}:{second:02}.{milli:03}Z")
}

fn message(number: usize, size: usize, rng: &mut fastrand::Rng) -> String {
    let mut text = format!(r#"{{"@timestamp":"{}","message":""#, timestamp(number));
    while text.len() < size {
        // 6,000 distinct words, so that there is text to analyse and a dictionary to build.
        text += RESOURCES[rng.usize(..RESOURCES.len())];
        text += itoa::Buffer::new().format(rng.u16(..1000));
        text.push(' ');
    }
    text.truncate(size - 2);
    text + r#""}"#
}

fn log_line(number: usize, rng: &mut fastrand::Rng) -> String {
    let [level, service, method, resource, remark] =
        [LEVELS, SERVICES, METHODS, RESOURCES, REMARKS]
            .map(|words| words[rng.usize(..words.len())]);
    let status = STATUSES[rng.usize(..STATUSES.len())];
    let timestamp = timestamp(number);
    let (host, entity, took, trace) =
        (rng.u8(..40), rng.u32(..1_000_000), rng.u32(1..900), rng.u64(..));
    let client = format!("10.{}.{}.{}", rng.u8(..4), rng.u8(..), rng.u8(1..));
    format!(
        "{{\"@timestamp\":\"{timestamp}\",\"level\":\"{level}\",\
         \"service\":\"{service}\",\"host\":\"web-{host:02}\",\"client_ip\":\"{client}\",\"status\":{status},\
         \"duration_ms\":{took},\"trace_id\":\"{trace:016x}\",\
         \"message\":\"{method} /api/v2/{resource}/{entity} {remark}\"}}"
    )
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn documents_are_distinct_json_of_about_250_bytes() {
        let Documents { sources: lines, mean_size: mean } = Documents::logs(1000);
        assert!(lines.iter().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));
        assert_eq!(lines.iter().collect::<HashSet<_>>().len(), 1000);
        assert!((235..=265).contains(&mean), "{mean}");
    }

    #[test]
    fn sized_documents_are_json_of_that_size() {
        for size in [SMALLEST as usize, 100, 100_000] {
            let documents = Documents::of_size(3, size);
            assert_eq!(documents.source(2).len(), size);
            serde_json::from_slice::<serde_json::Value>(documents.source(2)).unwrap();
        }
    }
}

//! Web-server log documents of about 250 bytes, made once and reused.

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

pub(crate) struct Documents(Vec<String>);

impl Documents {
    pub fn new(count: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        Self((0..count).map(|number| document(number, &mut rng)).collect())
    }

    /// A source line with its newline. Serials wrap around.
    pub fn line(&self, serial: u64) -> &[u8] {
        self.0[(serial % self.0.len() as u64) as usize].as_bytes()
    }
}

fn document(number: usize, rng: &mut fastrand::Rng) -> String {
    let [level, service, method, resource, remark] =
        [LEVELS, SERVICES, METHODS, RESOURCES, REMARKS]
            .map(|words| words[rng.usize(..words.len())]);
    let status = STATUSES[rng.usize(..STATUSES.len())];
    let (minute, second, milli) = (number / 6000 % 60, number / 100 % 60, number % 100 * 10);
    let (host, entity, took, trace) =
        (rng.u8(..40), rng.u32(..1_000_000), rng.u32(1..900), rng.u64(..));
    let client = format!("10.{}.{}.{}", rng.u8(..4), rng.u8(..), rng.u8(1..));
    format!(
        "{{\"@timestamp\":\"2027-01-01T12:{minute:02}:{second:02}.{milli:03}Z\",\"level\":\"{level}\",\
         \"service\":\"{service}\",\"host\":\"web-{host:02}\",\"client_ip\":\"{client}\",\"status\":{status},\
         \"duration_ms\":{took},\"trace_id\":\"{trace:016x}\",\
         \"message\":\"{method} /api/v2/{resource}/{entity} {remark}\"}}\n"
    )
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn documents_are_distinct_json_of_about_250_bytes() {
        let Documents(lines) = Documents::new(1000);
        assert!(lines.iter().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));
        assert_eq!(lines.iter().collect::<HashSet<_>>().len(), 1000);
        let mean = lines.iter().map(String::len).sum::<usize>() / 1000;
        assert!((235..=265).contains(&mean), "{mean}");
    }
}

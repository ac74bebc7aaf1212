//! What a case needs of the server, and the count of the cases that ran and were skipped.

use crate::cluster::{Cluster, Product, report};

/// The names that a case may need. Any other is a typo, which would skip it everywhere.
const KNOWN: [&str; 9] = [
    "opensearch",
    "elasticsearch",
    "ingest-common",
    "lang-painless",
    "reindex",
    "data-streams",
    "rest-root",
    "x-pack-security",
    "opensearch-security",
];

/// Whether the server under test lacks one of `needs`. The suite's output then says that the
/// calling test was skipped.
pub async fn skips(needs: &[&str]) -> bool {
    let features = Features::of(Cluster::shared()).await;
    let Some(need) = needs.iter().find(|need| !features.has(need)) else { return false };
    // The harness names each thread after its test.
    report(&format!("SKIPPED {}: needs {need}", std::thread::current().name().unwrap_or("a test")));
    true
}

/// The server's product, modules and plugins, as it reports them.
pub struct Features(Vec<String>);

impl Features {
    pub async fn of(cluster: Cluster) -> Self {
        let about = cluster.about().await;
        let lists = [&about["modules"], &about["plugins"]].into_iter();
        let modules = lists.flat_map(|list| list.as_array().expect("modules and plugins"));
        let mut names: Vec<_> = modules.filter_map(|module| module["name"].as_str()).collect();
        // A security module may be installed and turned off.
        names.retain(|name| cluster.access.login.is_some() || !name.ends_with("-security"));
        match cluster.product().await {
            // It has the data stream APIs and `GET /` in its core.
            Product::OpenSearch => names.extend(["opensearch", "data-streams", "rest-root"]),
            Product::Elasticsearch { .. } => names.push("elasticsearch"),
        }
        Self(names.into_iter().map(str::to_owned).collect())
    }

    pub fn has(&self, name: &str) -> bool {
        assert!(KNOWN.contains(&name), "no case can need {name:?}");
        self.0.iter().any(|held| held == name)
    }

    /// The cases of `suite` that this server can run. The suite's output names the others.
    pub fn select<T, N: AsRef<str>>(
        &self,
        suite: &str,
        mut cases: Vec<T>,
        describe: impl Fn(&T) -> (&str, &[N]),
    ) -> Vec<T> {
        let total = cases.len();
        cases.retain(|case| {
            let (name, needs) = describe(case);
            let missing = needs.iter().map(N::as_ref).find(|need| !self.has(need));
            missing
                .inspect(|need| report(&format!("SKIPPED {suite}, {name}: needs {need}")))
                .is_none()
        });
        report(&format!("CASES {suite}: {} run, {} skipped", cases.len(), total - cases.len()));
        cases
    }
}

//! The load generator: a group of like writers, each with one connection and one request out.

mod corpus;
pub(crate) mod documents;
mod figures;
mod requests;
mod run;
mod zipf;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer};
use tokio_util::sync::CancellationToken;

pub use self::corpus::Corpus;
pub(crate) use self::figures::Tally;
pub use self::figures::{Figures, Latency, Moment};
pub(crate) use self::run::Run;
pub use self::zipf::Zipf;
use crate::Error;
use crate::client::Endpoint;
use crate::server::MAX_BODY;
use crate::shipper::{Api, Backoff, Behaviour};

const MAX_WRITERS: usize = 50_000;
const MAX_CREDENTIALS: usize = 100_000;
const MAX_DURATION: Duration = Duration::from_secs(24 * 3600);

/// A `[[load]]` table of a scenario file.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Load {
    pub name: String,
    pub writers: usize,
    pub api: Api,
    /// Documents per bulk. The other APIs ignore it.
    pub batch: usize,
    /// The load ends after this long, or once `count` documents are sent.
    #[serde(deserialize_with = "duration")]
    pub duration: Duration,
    pub count: Option<u64>,
    /// Documents a second, which makes the loop open: requests fall due whether or not earlier
    /// ones have been answered.
    pub rate: Option<u64>,
    /// Each document of a bulk picks its own index, the nth with a chance in proportion to 1/n.
    pub mixed: bool,
    pub own_ids: bool,
    /// Own ids that repeat after this many documents.
    pub keys: Option<u64>,
    /// Updates with `doc_as_upsert`, under own ids.
    pub upsert: bool,
    /// Of generated documents. Without it they are log lines of about 250 bytes.
    pub document_size: Option<ByteSize>,
    /// Takes the place of generated documents.
    #[serde(skip)]
    pub corpus: Option<Arc<Corpus>>,
    /// The body of a search.
    pub search: String,
    pub filter_path: Option<String>,
    /// Added unless the endpoint has one of the same name.
    pub headers: BTreeMap<String, String>,
    /// Requests take turns among this many made-up API keys.
    pub credentials: usize,
    pub gzip: bool,
    pub retry: bool,
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub backoff: Duration,
    #[serde(deserialize_with = "duration")]
    pub max_backoff: Duration,
}

fn duration<'de, D: Deserializer<'de>>(value: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(value)?).map_err(serde::de::Error::custom)
}

impl Default for Load {
    fn default() -> Self {
        Self {
            name: String::new(),
            writers: 16,
            api: Api::Bulk,
            batch: 125,
            duration: Duration::from_secs(10),
            count: None,
            rate: None,
            mixed: false,
            own_ids: false,
            keys: None,
            upsert: false,
            document_size: None,
            corpus: None,
            search: r#"{"query":{"match_all":{}}}"#.into(),
            filter_path: None,
            headers: BTreeMap::new(),
            credentials: 0,
            gzip: false,
            retry: false,
            timeout: Behaviour::default().timeout,
            backoff: Backoff::default().first,
            max_backoff: Backoff::default().longest,
        }
    }
}

/// Where a load goes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Destination {
    pub indices: Vec<String>,
    /// Data streams take only `create`.
    pub are_streams: bool,
}

impl Load {
    /// Writes to an index that the caller looks after.
    pub async fn write_to(
        &self,
        endpoint: &Endpoint,
        index: &str,
        stop: Option<&CancellationToken>,
    ) -> Result<Figures, Error> {
        self.check()?;
        let destination = Destination { indices: vec![index.to_owned()], are_streams: false };
        let run = Run::new(self, 0, endpoint, &destination)?;
        run.clone().go(stop.cloned().unwrap_or_default()).await;
        Ok(run.figures())
    }

    pub fn behaviour(&self) -> Behaviour {
        let backoff = Backoff { first: self.backoff, longest: self.max_backoff };
        Behaviour { timeout: self.timeout, retry: self.retry.then_some(backoff), gzip: self.gzip }
    }

    /// Its name if it has one, and its shape.
    pub fn title(&self) -> String {
        let Self { name, writers, batch, .. } = self;
        let shape = match self.api {
            Api::Bulk => format!("{writers} × {batch} per bulk"),
            Api::Document => format!("{writers} × single documents"),
            Api::Search => format!("{writers} × searches"),
        };
        let name = if name.is_empty() { String::new() } else { format!("{name}: ") };
        let rate = self.rate.map(|rate| format!(" at {rate} a second")).unwrap_or_default();
        format!("{name}{shape}{rate}")
    }

    /// Documents per request. A search counts as one.
    fn per_request(&self) -> u64 {
        if self.api == Api::Bulk { self.batch as u64 } else { 1 }
    }

    pub(crate) fn has_ids(&self) -> bool {
        self.own_ids || self.upsert || self.keys.is_some()
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let refuse = |why: String| Err(Error::Setting(why));
        let amounts = [
            ("writers", Some(self.writers as u64), MAX_WRITERS as u64),
            ("batch", Some(self.batch as u64), 10_000_000),
            ("count", self.count, u64::MAX),
            ("rate", self.rate, 1_000_000_000),
            ("keys", self.keys, u64::MAX),
        ];
        for (name, amount, most) in amounts {
            match amount {
                Some(0) => return refuse(format!("{name} must be at least 1")),
                Some(amount) if amount > most => {
                    return refuse(format!("{name} must be at most {most}"));
                }
                _ => {}
            }
        }
        if self.credentials > MAX_CREDENTIALS {
            return refuse(format!("credentials must be at most {MAX_CREDENTIALS}"));
        }
        let times = [self.duration, self.timeout, self.backoff, self.max_backoff];
        if self.duration.is_zero() || times.iter().any(|time| *time > MAX_DURATION) {
            return refuse("duration must be above 0, and no time may be over 24h".into());
        }
        if self.document_size.is_some_and(|size| size.as_u64() < documents::SMALLEST) {
            return refuse(format!("document_size must be at least {}B", documents::SMALLEST));
        }
        if self.mean_size().saturating_mul(self.per_request()) > MAX_BODY as u64 {
            let most = ByteSize(MAX_BODY as u64);
            return refuse(format!("a request would be over {most}: lower batch or document_size"));
        }
        Ok(())
    }

    /// Bytes per document.
    fn mean_size(&self) -> u64 {
        match &self.corpus {
            Some(corpus) => corpus.documents.mean_size(),
            None => self.document_size.map_or(250, |size| size.as_u64()),
        }
    }
}

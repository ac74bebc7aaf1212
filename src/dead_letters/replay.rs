//! Sends dead letters to the cluster again, in their order and with the proxy's own login.

use std::time::Duration;

use anyhow::bail;
use bytes::Bytes;
use foldhash::HashSet;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};

use crate::bulk::{CallKind, ErrorDetail, Item, Items, Reply, Single, on_one_line, read_actions};
use crate::store::Letter;
use crate::transport::{Call, RequestBody, Sender, Transport};

const BATCH_ACTIONS: usize = 500;
const BATCH_BYTES: usize = 1024 * 1024;
const TIMEOUT: Duration = Duration::from_secs(120);

/// What is sent for one letter.
pub struct Resend {
    id: String,
    /// `None` for an action of a bulk.
    method: Option<Method>,
    url: String,
    body: Vec<u8>,
}

pub struct Replay {
    transport: Transport,
    /// Actions for one URL.
    batch: Vec<Resend>,
    /// The ids of the letters that the cluster has stored.
    pub stored: HashSet<String>,
    pub stored_count: usize,
    pub refused_count: usize,
}

impl Resend {
    /// Only a write of documents can be made of a letter, whatever has been put into it.
    pub fn of(letter: &Letter) -> Result<Self, String> {
        if letter.url.is_empty() {
            return Err("it has no `url`, as for what is left of a damaged record".into());
        }
        let url: Uri = letter.url.parse().or(Err("its `url` is not valid"))?;
        let (id, source) = (letter.id.clone(), letter.source_bytes()?);
        let (method, body, actions) = match (&letter.action, &letter.method) {
            (Some(action), None) => {
                let CallKind::Bulk(endpoint, _) = CallKind::read(&Method::POST, &url) else {
                    return Err("its `url` is not that of a bulk".into());
                };
                let mut body = [&*on_one_line(action.get().as_bytes()), b"\n"].concat();
                let read = |body: &[u8]| read_actions(body, endpoint.default_index.as_deref());
                if source.is_some() && read(&body).is_ok() {
                    return Err("it is a delete, which takes no source".into());
                }
                if source.as_ref().is_some_and(|it| it.contains(&b'\n')) {
                    return Err("its source has line breaks, which a bulk cannot have".into());
                }
                body.extend(source.iter().flat_map(|it| it.iter().chain(b"\n")));
                let actions = read(&body).map_err(|cause| cause.to_string())?;
                (None, body, actions)
            }
            (None, Some(method)) => {
                let call = method.parse().ok().and_then(|it| Some((Single::read(&it, &url)?, it)));
                let (single, method) =
                    call.ok_or("its `method` and `url` do not write one document")?;
                (Some(method), source.unwrap_or_default().into(), single.as_action(&[]))
            }
            _ => return Err("it needs either `action` or `method`".into()),
        };
        let target = &actions.targets[0].name;
        if !letter.index.is_empty() && letter.index != **target {
            return Err(format!(
                "its `index` is {:?}, but its `url` or `action` names {target:?}; change both",
                letter.index
            ));
        }
        Ok(Self {
            id,
            method,
            url: url.path_and_query().map_or("/", |it| it.as_str()).into(),
            body,
        })
    }
}

impl Replay {
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            batch: Vec::new(),
            stored: HashSet::default(),
            stored_count: 0,
            refused_count: 0,
        }
    }

    /// Fails if it is of no use to go on.
    pub async fn push(&mut self, resend: Resend) -> anyhow::Result<()> {
        let bytes = self.batch.iter().map(|it| it.body.len()).sum::<usize>() + resend.body.len();
        let joins = |first: &Resend| {
            first.method.is_none() && resend.method.is_none() && first.url == resend.url
        };
        if !self.batch.first().is_some_and(joins)
            || self.batch.len() >= BATCH_ACTIONS
            || bytes > BATCH_BYTES
        {
            self.flush().await?;
        }
        self.batch.push(resend);
        Ok(())
    }

    pub async fn flush(&mut self) -> anyhow::Result<()> {
        let batch = std::mem::take(&mut self.batch);
        if batch.is_empty() || self.send(&batch).await? {
            return Ok(());
        }
        for resend in batch.chunks(1) {
            self.send(resend).await?;
        }
        Ok(())
    }

    /// Returns false if several letters were refused as a whole, which one of them may have caused.
    async fn send(&mut self, batch: &[Resend]) -> anyhow::Result<bool> {
        let (first, body) =
            (&batch[0], Bytes::from_iter(batch.iter().flat_map(|it| &it.body).copied()));
        let media_type =
            if first.method.is_some() { "application/json" } else { "application/x-ndjson" };
        let call = Call {
            method: first.method.clone().unwrap_or(Method::POST),
            path_and_query: first.url.clone(),
            headers: HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(media_type))]),
            body: RequestBody::replayable(body.len(), move || std::iter::once(body.clone())),
            sender: Sender::Proxy,
            ..Call::default()
        };
        let reply = self.transport.fetch(call, TIMEOUT).await?;
        if reply.refuses_credentials() {
            bail!(
                "the cluster does not accept the login: give --username and --password-file, or --api-key-file"
            );
        }
        if first.method.is_some() && reply.is_document_written() {
            self.note(first, None);
        } else if let Some(items) = Items::read(&reply.body, batch.len()) {
            for (resend, item) in batch.iter().zip(&items.list) {
                self.note(resend, refusal_in(item, items.summary.errors));
            }
        } else if !reply.status.is_client_error() && !is_about_document(&reply, first) {
            bail!("{}; the letters of this call may or may not be stored", describe_reply(&reply));
        } else if batch.len() > 1 && reply.status != StatusCode::TOO_MANY_REQUESTS {
            return Ok(false);
        } else {
            batch.iter().for_each(|resend| self.note(resend, Some(describe_reply(&reply))));
        }
        Ok(true)
    }

    fn note(&mut self, resend: &Resend, refusal: Option<String>) {
        match refusal {
            Some(refusal) => {
                eprintln!("letter {:?} was refused: {refusal}", resend.id);
                self.refused_count += 1;
            }
            None => {
                self.stored.insert(resend.id.clone());
                self.stored_count += 1;
            }
        }
    }
}

/// `None` for an item that shows its letter to be done with.
fn refusal_in(item: &Item, has_errors: bool) -> Option<String> {
    // OpenSearch can swap the items of the documents that a pipeline has dropped or failed.
    if item.is_dropped() && has_errors {
        return Some("a pipeline dropped or failed it".into());
    }
    let is_done = item.error.is_none() && (item.status < 300 || item.result == Some("not_found"));
    (!is_done).then(|| describe(item.status, item.error.and_then(ErrorDetail::read)))
}

/// A pipeline that fails a single document gives a 500.
fn is_about_document(reply: &Reply, resend: &Resend) -> bool {
    resend.method.is_some()
        && reply.status == StatusCode::INTERNAL_SERVER_ERROR
        && reply.error().is_some()
}

fn describe_reply(reply: &Reply) -> String {
    describe(reply.status.as_u16(), reply.error().and_then(ErrorDetail::read))
}

fn describe(status: u16, error: Option<ErrorDetail>) -> String {
    let detail = error.map(|it| format!(", {:?}: {:?}", it.kind, it.reason.unwrap_or_default()));
    format!("status {status}{}", detail.unwrap_or_default())
}

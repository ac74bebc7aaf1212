//! Counts searches, flags partial results, and reuses empty answers under a lease.

mod call;
pub mod head;
mod leases;
pub mod searched;

use std::time::Instant;

use http::header::CONTENT_LENGTH;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};

use self::call::{Kind, Search};
use self::head::Head;
pub use self::leases::Leases;
use super::incoming::{Origin, read_small};
use crate::bulk::{Encoding, Filter, inflate_start};
use crate::message::{Body, EchoedHeaders, inflate, own_failure};
use crate::stats::{Account, Count};

const PARTIAL: HeaderName = HeaderName::from_static("x-bulkweir-partial");
/// A longer search is streamed on unread. This much is in the connection's read buffer anyway.
const BODY_BYTES: usize = 16 * 1024;
/// How much of a reply is read to find `_shards`, in two tries. The first size holds any empty
/// answer. The second is for a scroll id that names thousands of shards.
const HEAD_BYTES: [usize; 2] = [4 * 1024, 256 * 1024];

pub async fn serve<F: Future<Output = Response<Body>>>(
    leases: &Leases,
    origin: &Origin,
    request: Request<Body>,
    next: impl FnOnce(Request<Body>) -> F,
) -> Response<Body> {
    let Some(search) = Search::read(request.method(), request.uri()) else {
        return next(request).await;
    };
    let (account, (mut head, mut body)) = (origin.account(&search.indices), request.into_parts());
    let query = match read_small(&head.headers, &mut body, BODY_BYTES).await {
        Ok(query) => query,
        Err(failure) => return *failure,
    };
    account.add(Count::Searches, 1);
    let rule = origin.rules.lease(&search.indices).filter(|_| search.kind == Kind::Plain);
    let lease = rule.zip(query.as_ref()).map(|(rule, query)| leases::Request {
        identity: call::identity(&head, origin.credentials, query),
        rule,
        indices: &search.indices,
        credentials: origin.credentials,
        credential_headers: origin.rules.harmless.credential_headers(&head.headers),
    });
    let echoed = EchoedHeaders::of(&head.headers);
    let with_cluster_headers = |mut reply: Response<Body>| {
        echoed.apply(reply.headers_mut());
        leases.transport.upstream_headers.apply(&mut reply);
        reply
    };
    let mut leader = None;
    if let Some(lease) = &lease {
        match leases.consult(lease).await {
            Ok(reused) => {
                account.add(Count::EmptySearches, 1);
                account.add(Count::ReusedSearches, 1);
                return with_cluster_headers(reused);
            }
            Err(own) => leader = Some(own),
        }
    }

    let is_read = search.kind != Kind::Multiple;
    let filter = is_read.then(|| call::widen_filter(&mut head)).flatten();
    let began = Instant::now();
    let mut reply = next(Request::from_parts(head, body)).await;
    if filter.is_some() {
        reply = inflate(reply).await;
    }
    let (found, is_whole) = match is_read && reply.status() == StatusCode::OK {
        true => inspect(&mut reply, filter.as_ref()).await,
        false => Default::default(),
    };
    account.add_time(Count::SearchSeconds, began.elapsed());
    let is_paging =
        query.is_some_and(|it| memchr::memmem::find(&it, b"\"search_after\"").is_some());
    let is_empty = is_whole && found.is_empty(is_paging);
    account.add(Count::EmptySearches, is_empty.into());
    account.add(Count::FailedSearches, (!reply.status().is_success()).into());
    if let Some((lease, leader)) = lease.zip(leader) {
        leases.conclude(&lease, leader, is_empty.then_some(&reply)).await;
    }
    match flag(&found, &account, &mut reply) {
        Some(failure) if origin.rules.is_strict(&search.indices) => with_cluster_headers(failure),
        _ => reply,
    }
}

/// Reads the reply's head, and tells whether that was all of it.
async fn inspect(reply: &mut Response<Body>, own_filter: Option<&Filter>) -> (Head, bool) {
    let encoding = Encoding::of(reply.headers());
    for bytes in HEAD_BYTES {
        let start = match reply.body_mut().gather(bytes).await {
            Ok(start) => start,
            Err(error) => {
                let reason = format!("the cluster's reply broke off: {error}");
                *reply =
                    own_failure(StatusCode::BAD_GATEWAY, "bulkweir_upstream_exception", &reason);
                break;
            }
        };
        let (json, is_all) = inflate_start(encoding, &start, bytes);
        let (head, is_whole) = (Head::read(&json), is_all && reply.body().is_whole());
        if let Some(end) = head.shards_end {
            if let Some(filter) =
                own_filter.filter(|_| encoding == Encoding::Plain && end < json.len())
            {
                let (start, replaced) = head::refilter(&json, end, filter);
                reply.body_mut().replace_start(replaced, start);
                reply.headers_mut().remove(CONTENT_LENGTH);
            }
            return (head, is_whole && bytes == HEAD_BYTES[0]);
        }
    }
    Default::default()
}

/// Marks a partial result, and returns the error that strict mode has for it.
fn flag(head: &Head, account: &Account, reply: &mut Response<Body>) -> Option<Response<Body>> {
    let (mark, cause) = match (head.timed_out, head.lacks_shards) {
        (false, false) => return None,
        (true, false) => ("timed_out", "the search timed out"),
        (false, true) => ("failed_shards", "some shards failed or did not answer"),
        (true, true) => ("timed_out, failed_shards", "the search timed out and some shards failed"),
    };
    account.add(Count::PartialSearches, 1);
    let reason =
        format!("{cause}, and bulkweir's `partial_results` makes that an error for this index");
    let mut failure = own_failure(
        StatusCode::INTERNAL_SERVER_ERROR,
        "bulkweir_partial_results_exception",
        &reason,
    );
    for reply in [reply, &mut failure] {
        reply.headers_mut().insert(PARTIAL, HeaderValue::from_static(mark));
    }
    Some(failure)
}

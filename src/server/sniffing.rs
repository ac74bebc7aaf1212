//! A layer on forwarded calls that gives every node the proxy's address, so that clients which
//! read the node list to find their hosts stay on the proxy.

use std::convert::Infallible;
use std::task::{Context, Poll};

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HOST};
use http::uri::Authority;
use http::{Method, Request, Response, StatusCode};
use serde_json::{Value, json};
use tower::Service;

use crate::bulk::{ReplyBuffer, is_signed};
use crate::message::{Body, Responding, inflate, own_failure};

const MAX_LIST_BYTES: usize = 16 * 1024 * 1024;

#[derive(Clone)]
pub(super) struct KeepSniffers<S> {
    pub inner: S,
    pub advertise: Option<Authority>,
    /// For a `Host` header without one.
    pub default_port: u16,
}

impl<S> KeepSniffers<S> {
    fn address<In>(&self, request: &Request<In>) -> Option<String> {
        let called = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
        let address = self.advertise.clone().or_else(called)?;
        Some(format!("{}:{}", address.host(), address.port_u16().unwrap_or(self.default_port)))
    }
}

impl<S, In> Service<Request<In>> for KeepSniffers<S>
where
    S: Service<Request<In>, Error = Infallible, Future = Responding>,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Responding;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<In>) -> Responding {
        let is_sniff = request.method() == Method::GET
            && lists_addresses(request.uri().path())
            && !is_signed(request.headers());
        let Some(address) = is_sniff.then(|| self.address(&request)).flatten() else {
            return self.inner.call(request);
        };
        request.headers_mut().remove(ACCEPT_ENCODING);
        let response = self.inner.call(request);
        Box::pin(async move {
            let (mut head, body) = inflate(response.await?).await.into_parts();
            let list = match body.read_whole(ReplyBuffer::exact(MAX_LIST_BYTES)).await {
                Ok(list) => list,
                Err(error) => {
                    let reason = format!("the node list could not be read: {error}");
                    return Ok(own_failure(
                        StatusCode::BAD_GATEWAY,
                        "bulkweir_upstream_exception",
                        &reason,
                    ));
                }
            };
            head.headers.remove(CONTENT_LENGTH);
            Ok(Response::from_parts(
                head,
                readdress(&list, &address).map_or(list.into(), Body::from),
            ))
        })
    }
}

/// `/_nodes/http` and `/_nodes/{which}/http`, also with other parts named beside `http`.
fn lists_addresses(path: &str) -> bool {
    let Some(rest) = path.strip_prefix("/_nodes/") else { return false };
    let (which, parts) = rest.trim_end_matches('/').rsplit_once('/').unwrap_or(("", rest));
    let parts = percent_encoding::percent_decode_str(parts).decode_utf8_lossy();
    which != "stats" && !which.contains('/') && parts.split([',', '/']).any(|part| part == "http")
}

fn readdress(list: &[u8], address: &str) -> Option<Vec<u8>> {
    let mut json: Value = serde_json::from_slice(list).ok()?;
    for node in json.get_mut("nodes")?.as_object_mut()?.values_mut() {
        for (pointer, own) in
            [("/http/publish_address", json!(address)), ("/http/bound_address", json!([address]))]
        {
            if let Some(theirs) = node.pointer_mut(pointer) {
                *theirs = own;
            }
        }
    }
    let is_pretty = list.starts_with(b"{\n");
    Some(if is_pretty { format!("{json:#}\n") } else { json.to_string() }.into())
}

//! Gives every node in the node list the proxy's address, so that clients which read that list to
//! find their hosts ("sniffing") stay on the proxy.

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HOST};
use http::uri::Authority;
use http::{Method, Request, Response, StatusCode};
use serde_json::{Value, json};

use crate::bulk::{ReplyBuffer, is_signed};
use crate::config::Settings;
use crate::message::{Body, inflate, own_failure};

const MAX_LIST_BYTES: usize = 16 * 1024 * 1024;

pub(super) struct Sniffing {
    advertise: Option<Authority>,
    /// For a `Host` header without one.
    default_port: u16,
}

impl Sniffing {
    pub fn new(settings: &Settings) -> Self {
        let default_port = if settings.keys.listener.is_some() { 443 } else { 80 };
        Self { advertise: settings.advertise.clone(), default_port }
    }

    fn address(&self, request: &Request<Body>) -> Option<String> {
        let called = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
        let address = self.advertise.clone().or_else(called)?;
        Some(format!("{}:{}", address.host(), address.port_u16().unwrap_or(self.default_port)))
    }

    pub async fn serve<F: Future<Output = Response<Body>>>(
        &self,
        mut request: Request<Body>,
        next: impl FnOnce(Request<Body>) -> F,
    ) -> Response<Body> {
        let is_sniff = request.method() == Method::GET
            && lists_addresses(request.uri().path())
            && !is_signed(request.headers());
        let Some(address) = is_sniff.then(|| self.address(&request)).flatten() else {
            return next(request).await;
        };
        request.headers_mut().remove(ACCEPT_ENCODING);
        let (mut head, body) = inflate(next(request).await).await.into_parts();
        head.headers.remove(CONTENT_LENGTH);
        match body.read_whole(ReplyBuffer::exact(MAX_LIST_BYTES)).await {
            Ok(list) => Response::from_parts(
                head,
                readdress(&list, &address).map_or(list.into(), Body::from),
            ),
            Err(error) => {
                let reason = format!("the node list could not be read: {error}");
                own_failure(StatusCode::BAD_GATEWAY, "bulkweir_upstream_exception", &reason)
            }
        }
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

//! Keeps the proxy's own credentials from callers that they are not meant for.

use std::net::IpAddr;

use http::header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Response, StatusCode};

use crate::bulk::is_signed;
use crate::config::Settings;
use crate::message::{Body, own_failure};

/// Headers that browsers add. A web page can make its visitor call the proxy (request forgery).
const BROWSER_HEADERS: [&str; 3] = ["origin", "referer", "sec-fetch-site"];

const SIGNATURE_HEADERS: [&str; 4] =
    ["authorization", "x-amz-content-sha256", "x-amz-date", "x-amz-security-token"];

pub(super) struct CredentialGuard {
    lends: bool,
    lends_signature: bool,
    /// Checks `Host` against DNS rebinding. Under TLS the certificate's name already prevents that.
    checks_host: bool,
    advertise: Option<Authority>,
}

impl CredentialGuard {
    /// `None` if no call can act in the proxy's name. A cluster may take a certificate as a login.
    pub fn new(settings: &Settings) -> Option<Self> {
        let lends = settings.lends_credentials;
        (lends || settings.keys.towards_cluster.is_some()).then(|| Self {
            lends,
            lends_signature: lends && settings.keys.signing.is_some(),
            checks_host: settings.keys.listener.is_none(),
            advertise: settings.advertise.clone(),
        })
    }

    /// Returns the refusal, if there is one. A signature for the proxy's own `Host` is of no use at
    /// Amazon, so if the proxy lends one, the call goes on as if it had come with none.
    pub fn admit(&self, headers: &mut HeaderMap) -> Option<Response<Body>> {
        if self.lends_signature && is_signed(headers) && self.is_own_host(headers) {
            for name in SIGNATURE_HEADERS {
                headers.remove(name);
            }
        }
        self.refusal(headers)
    }

    fn refusal(&self, headers: &HeaderMap) -> Option<Response<Body>> {
        let reason = if headers.contains_key(AUTHORIZATION) {
            return None;
        } else if BROWSER_HEADERS.iter().any(|name| headers.contains_key(*name)) {
            "the call has no Authorization header, and seems to come from a web page"
        } else if self.checks_host && !self.is_own_host(headers) {
            "the call has no Authorization header, and its Host is not an IP address, localhost \
             or bulkweir's `advertise`"
        } else if !self.lends {
            "the call has no Authorization header, and bulkweir's certificate is lent only with \
             `lend_credentials`"
        } else {
            return None;
        };
        let mut response = own_failure(StatusCode::UNAUTHORIZED, "security_exception", reason);
        // Some clients send their password only when asked.
        let challenge = HeaderValue::from_static("Basic realm=\"bulkweir\"");
        response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
        Some(response)
    }

    fn is_own_host(&self, headers: &HeaderMap) -> bool {
        let Some(called) = headers.get(HOST) else { return true };
        Authority::try_from(called.as_bytes()).is_ok_and(|called| {
            let mut names = self.advertise.iter().map(Authority::host).chain(["localhost"]);
            names.any(|name| name.eq_ignore_ascii_case(called.host()))
                || called.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        })
    }
}

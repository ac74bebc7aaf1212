//! Recognises Amazon's refusal of a signature, among the other replies with the status 403.

use std::time::Duration;

use http::{Response, StatusCode};
use serde_json::Value;
use tokio::time::timeout;

use crate::message::Body;

/// A refusal quotes the URL and the session token.
const REFUSAL_BYTES: usize = 16 * 1024;
pub(super) const MISMATCH: &str = "The request signature we calculated";
const READ_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SignatureRefusal {
    Expired,
    UnknownKey,
    /// The signature is too old or too new.
    Clock,
    /// The secret key, the region, the service or the signed `Host` is not what Amazon expects.
    Mismatch,
    /// Serverless answers a bad signature and a missing permission alike.
    Unexplained,
}

impl SignatureRefusal {
    /// `body` is that of a 403. Only the start of a message counts, since the rest may quote a client.
    pub fn of(body: &[u8]) -> Option<Self> {
        const STARTS: [(&str, SignatureRefusal); 6] = [
            ("The security token included in the request is expired", SignatureRefusal::Expired),
            ("The security token included in the request is invalid", SignatureRefusal::UnknownKey),
            ("Signature expired", SignatureRefusal::Clock),
            ("Signature not yet current", SignatureRefusal::Clock),
            (MISMATCH, SignatureRefusal::Mismatch),
            ("Credential should be scoped", SignatureRefusal::Mismatch),
        ];
        let body: Value = serde_json::from_slice(body).ok()?;
        if body["error"]["type"] == "Forbidden" {
            return Some(Self::Unexplained);
        }
        let message = body["message"].as_str()?;
        STARTS.iter().find(|(start, _)| message.starts_with(start)).map(|(_, refusal)| *refusal)
    }

    /// Leaves the reply as it is.
    pub(super) async fn of_response(response: &mut Response<Body>) -> Option<Self> {
        if response.status() != StatusCode::FORBIDDEN {
            return None;
        }
        let start = timeout(READ_TIMEOUT, response.body_mut().gather(REFUSAL_BYTES));
        Self::of(&Box::pin(start).await.ok()?.ok()?)
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Expired => "The AWS credentials have expired.",
            Self::UnknownKey => "It does not know the access key or the session token.",
            Self::Clock => "Check this machine's clock.",
            Self::Mismatch => "Check the secret key, `aws_service` and `aws_region`.",
            Self::Unexplained => {
                "Check the credentials, `aws_service`, `aws_region` and the collection's policies."
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_missing_permission_or_a_quote_is_no_refusal_of_the_signature() {
        let of = |body: Value| SignatureRefusal::of(body.to_string().as_bytes());
        let expired = "The security token included in the request is expired";
        assert_eq!(of(json!({"message": expired})), Some(SignatureRefusal::Expired));
        assert_eq!(of(json!({"message": format!("No permission for /{expired}")})), None);
        assert_eq!(of(json!({"error": {"type": "security_exception", "reason": expired}})), None);
        assert_eq!(SignatureRefusal::of(b"403 Request throttled due to too many requests"), None);
    }
}

//! Layer: signs a call for the node that it is about to go to.

use std::sync::Arc;
use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, SignableBody, SignableRequest, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderValue, Response};
use serde_json::json;
use tower::BoxError;

use super::Signer;
use crate::bulk::CallError;
use crate::config::NodeUrl;
use crate::transport::call::{Call, Next, Outcome, Sender, ToNode};
use crate::transport::signature_refusal::{MISMATCH, SignatureRefusal};

pub async fn call(
    signer: Option<Arc<Signer>>,
    (node, mut call): ToNode,
    next: impl Next<ToNode>,
) -> Outcome {
    let Some(signer) = signer.filter(|signer| signer.client.is_ours(&call)) else {
        return next.run((node, call)).await;
    };
    let never_sent = |cause: &str| CallError::NeverSent(format!("{}: {cause}", node.url));
    let credentials = (signer.chain.credentials().await)
        .map_err(|cause| never_sent(&format!("no AWS credentials to sign with: {cause}")))?;
    add_signature(&signer, &node.url, &credentials, &mut call)
        .map_err(|error| never_sent(&format!("cannot sign the call: {error}")))?;
    // With its signature, a lent call would look like one with credentials of its own.
    call.sender = Sender::Proxy;
    let mut response = next.run((node.clone(), call)).await?;
    match SignatureRefusal::of_response(&mut response).await {
        // A client would drop its documents on this 403, though the next credentials will do.
        Some(SignatureRefusal::Expired) => {
            signer.chain.note_expired(&credentials);
            Err(never_sent("Amazon says that the AWS credentials have expired"))
        }
        // Amazon's own words quote the proxy's session token.
        Some(refusal @ SignatureRefusal::Mismatch) => {
            let message = format!("{MISMATCH} does not match bulkweir's. {}", refusal.remedy());
            let mut own = Response::new(json!({"message": message}).to_string().into());
            *own.status_mut() = response.status();
            own.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            Ok(own)
        }
        _ => Ok(response),
    }
}

/// Signs no header but `Host` and its own. Gateways change others, and Serverless has refused
/// signatures that cover `Content-Length`.
fn add_signature(
    signer: &Signer,
    node: &NodeUrl,
    credentials: &Credentials,
    call: &mut Call,
) -> Result<(), BoxError> {
    let mut settings = SigningSettings::default();
    // Serverless requires this header, and the managed service accepts it.
    settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    let identity = credentials.clone().into();
    let params = (SigningParams::builder().identity(&identity).time(SystemTime::now()))
        .region(&signer.scope.region)
        .name(signer.scope.service.into())
        .settings(settings)
        .build()?;
    let host = signer.client.gateways.host_of(node);
    let body = call.body_sha256.take().map_or(SignableBody::empty(), SignableBody::Precomputed);
    let (method, uri) = (call.method.as_str(), node.join(&call.path_and_query)?.to_string());
    let request = SignableRequest::new(method, uri, [("host", host)].into_iter(), body)?;
    let (headers, _) = sign(request, &params.into())?.into_parts().0.into_parts();
    for header in headers {
        let mut value = HeaderValue::from_str(header.value())?;
        value.set_sensitive(header.sensitive());
        call.headers.insert(header.name(), value);
    }
    call.headers.insert(HOST, host.parse()?);
    Ok(())
}

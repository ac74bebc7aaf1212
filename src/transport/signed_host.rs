//! Layer: names the cause when Amazon refuses a call that a client has signed for another `Host`
//! than the cluster's. Such a call is still sent, since a gateway may accept it.

use std::sync::Arc;

use http::StatusCode;
use http::header::HOST;

use super::call::{Next, Outcome, ToNode};
use super::client::Client;
use super::signature_refusal::SignatureRefusal;
use crate::bulk::is_signed;
use crate::message::own_failure;

pub async fn call(client: Arc<Client>, (node, call): ToNode, next: impl Next<ToNode>) -> Outcome {
    let expected = client.gateways.host_of(&node.url);
    let is_for_another = is_signed(&call.headers)
        && call
            .headers
            .get(HOST)
            .is_some_and(|it| !it.as_bytes().eq_ignore_ascii_case(expected.as_ref()));
    let mut response = next.run((node.clone(), call)).await?;
    if !is_for_another {
        return Ok(response);
    }
    let refusal = SignatureRefusal::of_response(&mut response).await;
    if !matches!(refusal, Some(SignatureRefusal::Mismatch | SignatureRefusal::Unexplained)) {
        return Ok(response);
    }
    let reason = format!(
        "Amazon refused this request, which is signed for another Host than the cluster's: sign \
         for {expected} and send that as the Host, or let bulkweir sign, with `aws_service` and \
         `lend_credentials`"
    );
    Ok(own_failure(StatusCode::FORBIDDEN, "security_exception", &reason))
}

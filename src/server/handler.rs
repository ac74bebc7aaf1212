//! What a connection needs of the service behind it, in either version of HTTP.

use std::convert::Infallible;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::Service;

use crate::message::{Body, HangUp};

/// Header count. High, since the cluster limits only a head's size. hyper allocates it per request.
pub(super) const MAX_HEADERS: usize = 1024;

pub trait Handler:
    Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send + 'static>
{
}

impl<S> Handler for S
where
    S: Service<Request<Incoming>, Response = Response<Body>, Error = Infallible>,
    S::Future: Send + 'static,
{
}

/// The error makes hyper close the connection, or in HTTP/2 reset the stream.
pub(super) fn unless_hung_up(response: Response<Body>) -> Result<Response<Body>, &'static str> {
    match response.extensions().get::<HangUp>() {
        Some(_) => Err("closed in place of a refusal"),
        None => Ok(response),
    }
}

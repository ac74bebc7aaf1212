//! The body of a reply or of a forwarded call, whose start can be looked at on its way.

use std::convert::Infallible;
use std::future::ready;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use http::{HeaderValue, Request, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Either};
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use tower::{BoxError, ServiceExt, service_fn};
use tower_http::decompression::Decompression;

use crate::bulk::Encoding;

/// What is at hand goes first, and then whatever is still to arrive.
#[derive(Default)]
pub struct Body {
    pieces: [Bytes; 3],
    /// Without it, the body has a Content-Length, which Fluent Bit needs.
    rest: Option<Either<Incoming, BoxBody<Bytes, BoxError>>>,
}

impl<T: Into<Bytes>> From<T> for Body {
    fn from(whole: T) -> Self {
        Self::of_pieces([whole.into(), Bytes::new(), Bytes::new()])
    }
}

impl Body {
    pub fn of_pieces(pieces: [Bytes; 3]) -> Self {
        Self { pieces, rest: None }
    }

    pub fn streamed(rest: Incoming) -> Self {
        Self { rest: (!rest.is_end_stream()).then_some(Either::Left(rest)), ..Self::default() }
    }

    pub fn pieces(&self) -> &[Bytes; 3] {
        &self.pieces
    }

    pub fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    /// Waits until `bytes` or all of a streamed body are at hand, and returns what is.
    pub async fn gather(&mut self, bytes: usize) -> Result<Bytes, BoxError> {
        let start = &mut self.pieces[0];
        while start.len() < bytes
            && let Some(rest) = &mut self.rest
        {
            let frame = rest.frame().await.transpose()?;
            if frame.is_none() || rest.is_end_stream() {
                self.rest = None;
            }
            let more = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
            if start.is_empty() {
                *start = more;
            } else {
                let mut joined = bytes::BytesMut::from(std::mem::take(start));
                joined.extend_from_slice(&more);
                *start = joined.freeze();
            }
        }
        Ok(start.clone())
    }

    /// Puts `new` in place of the first `bytes` that were gathered.
    pub fn replace_start(&mut self, bytes: usize, new: Vec<u8>) {
        self.pieces = [new.into(), self.pieces[0].slice(bytes..), Bytes::new()];
    }
}

/// Undoes a reply's gzip or deflate as it streams. A gateway may compress without being asked.
pub async fn inflate(mut reply: Response<Body>) -> Response<Body> {
    // The library knows one spelling of each.
    let encoding = HeaderValue::from_static(match Encoding::of(reply.headers()) {
        Encoding::Plain | Encoding::Unknown => return reply,
        Encoding::Gzip => "gzip",
        Encoding::Deflate => "deflate",
    });
    reply.headers_mut().insert(CONTENT_ENCODING, encoding);
    let mut reply = Some(reply);
    let source = service_fn(move |_| ready(Ok::<_, Infallible>(reply.take().unwrap_or_default())));
    let Ok(plain) = Decompression::new(source).oneshot(Request::new(())).await;
    plain.map(|body| Body { rest: Some(Either::Right(body.boxed())), ..Body::default() })
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { pieces, rest } = self.get_mut();
        match (pieces.iter_mut().find(|piece| !piece.is_empty()), rest) {
            (Some(piece), _) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(piece))))),
            (None, Some(rest)) => Pin::new(rest).poll_frame(context),
            (None, None) => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.pieces.iter().all(Bytes::is_empty)
            && self.rest.as_ref().is_none_or(Either::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let at_hand: u64 = self.pieces.iter().map(|it| it.len() as u64).sum();
        let to_come = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        to_come.map_or_else(SizeHint::new, |to_come| SizeHint::with_exact(at_hand + to_come))
    }
}

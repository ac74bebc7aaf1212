//! The body of a reply or of a forwarded call, whose start can be looked at on its way.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use async_compression::tokio::bufread::{DeflateDecoder, GzipDecoder, ZlibDecoder};
use bytes::Bytes;
use futures_util::TryStreamExt;
use http::Response;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Either, StreamBody};
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};
use tower::BoxError;

use super::window::Window;
use crate::bulk::{Encoding, ReplyBuffer, has_zlib_header};

/// Buffered pieces, followed by a stream of whatever is still to arrive.
#[derive(Default)]
pub struct Body {
    pieces: [Bytes; 3],
    /// Without it, the body has a Content-Length, which Fluent Bit needs.
    rest: Option<Either<Incoming, BoxBody<Bytes, BoxError>>>,
    window: Option<Window>,
}

impl<T: Into<Bytes>> From<T> for Body {
    fn from(whole: T) -> Self {
        Self::of_pieces([whole.into(), Bytes::new(), Bytes::new()])
    }
}

impl Body {
    pub fn of_pieces(pieces: [Bytes; 3]) -> Self {
        Self { pieces, ..Self::default() }
    }

    pub fn streamed(rest: Incoming) -> Self {
        Self { rest: (!rest.is_end_stream()).then_some(Either::Left(rest)), ..Self::default() }
    }

    /// Makes a streamed body wait while two of its frames are still held, as in the write queue of a
    /// slow client. A reader that keeps every frame must use [`Self::read_whole`].
    pub fn with_window(self) -> Self {
        Self { window: self.rest.is_some().then(Window::new), ..self }
    }

    pub fn pieces(&self) -> &[Bytes; 3] {
        &self.pieces
    }

    pub fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    /// Waits until `bytes` or all of a streamed body are buffered, and returns the buffer.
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

    /// Copies frames as they come, so that a large reply is not held once in frames and once whole.
    pub async fn read_whole(mut self, mut whole: ReplyBuffer) -> Result<Bytes, BoxError> {
        whole.expect(self.size_hint().lower() as usize);
        while let Some(frame) = self.frame().await {
            whole.push(frame?.data_ref().map_or(&[], |data| data))?;
        }
        Ok(whole.finish())
    }

    /// Puts `new` in place of the first `bytes` that were gathered.
    pub fn replace_start(&mut self, bytes: usize, new: Vec<u8>) {
        self.pieces = [new.into(), self.pieces[0].slice(bytes..), Bytes::new()];
    }
}

/// Undoes a reply's gzip or deflate as it streams. A gateway may compress without being asked.
pub async fn inflate(reply: Response<Body>) -> Response<Body> {
    let is_deflate = match Encoding::of(reply.headers()) {
        Encoding::Plain | Encoding::Unknown => return reply,
        encoding => encoding == Encoding::Deflate,
    };
    let (mut head, mut body) = reply.into_parts();
    head.headers.remove(CONTENT_ENCODING);
    head.headers.remove(CONTENT_LENGTH);
    // If this fails, the decoder meets a stream that breaks off, and fails too.
    let start = body.gather(2).await;
    let input = StreamReader::new(body.map_err(io::Error::other).into_data_stream());
    let plain: Pin<Box<dyn AsyncRead + Send + Sync>> = match start {
        Ok(start) if start.is_empty() => Box::pin(input),
        Ok(start) if is_deflate && has_zlib_header(&start) => Box::pin(ZlibDecoder::new(input)),
        Ok(_) if is_deflate => Box::pin(DeflateDecoder::new(input)),
        _ => {
            let mut decoder = GzipDecoder::new(input);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
    };
    let frames = StreamBody::new(ReaderStream::new(plain).map_ok(Frame::data).err_into());
    let rest = Some(Either::Right(frames.boxed()));
    Response::from_parts(head, Body { rest, ..Body::default() })
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { pieces, rest, window } = self.get_mut();
        match (pieces.iter_mut().find(|piece| !piece.is_empty()), rest) {
            (Some(piece), _) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(piece))))),
            (None, Some(rest)) => match window {
                Some(window) => window.poll_frame(context, Pin::new(rest)),
                None => Pin::new(rest).poll_frame(context),
            },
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

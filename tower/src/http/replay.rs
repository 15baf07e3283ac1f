//! Records a request's body as it is sent, so that it can be replayed to another backend.

use std::pin::Pin;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{Empty, Full};

/// A request's body that can be sent to a second backend.
///
/// `String`, `Full`, `Empty`, the two boxed bodies, and tonic's and axum's `Body` all can. Box any
/// other, as in `request.map(BodyExt::boxed)`. It cannot be implemented outside this crate.
pub trait RequestBody: sealed::Sealed {}

impl<B: sealed::Sealed> RequestBody for B {}

pub(super) mod sealed {
    pub trait Sealed: Sized + Send + 'static {
        /// Returns a replayer. A streaming body is wrapped so that up to `max_bytes` are recorded.
        fn record(&mut self, max_bytes: usize) -> super::Replayer<Self>;
    }
}

/// Creates copies of a recorded body.
#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub struct Replayer<B> {
    /// Returns `None` if the body was too long to record.
    pub(super) replay: Box<dyn Fn() -> Option<B> + Send + Sync>,
    /// `None` for a body that is all in memory.
    pub(super) upload: Option<Arc<UploadProgress>>,
}

/// The current attempt's progress in reading the client's body.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum UploadState {
    /// The backend has not polled the body.
    Unread,
    /// The backend has read some or all of the body, or its progress is unknown.
    #[default]
    Read,
    /// The backend has asked for more than the client has sent.
    AwaitingClient,
    /// The client's body returned an error.
    Failed,
}

/// An atomic [`UploadState`].
pub(super) struct UploadProgress(AtomicU8);

impl UploadProgress {
    pub(super) fn get(&self) -> UploadState {
        use UploadState::{AwaitingClient, Failed, Read, Unread};
        // The order must match the declaration of `UploadState`.
        [Unread, Read, AwaitingClient, Failed][usize::from(self.0.load(Relaxed))]
    }

    fn set(&self, state: UploadState) {
        self.0.store(state as u8, Relaxed);
    }
}

macro_rules! impl_replay_by_cloning {
    ($($body:ty),*) => {$(
        impl sealed::Sealed for $body {
            fn record(&mut self, _: usize) -> Replayer<Self> {
                let copy = self.clone();
                Replayer { replay: Box::new(move || Some(copy.clone())), upload: None }
            }
        }
    )*};
}
impl_replay_by_cloning!(String, Full<Bytes>, Empty<Bytes>);

impl<E: 'static> sealed::Sealed for BoxBody<Bytes, E> {
    fn record(&mut self, max_bytes: usize) -> Replayer<Self> {
        record_stream(self, max_bytes, Self::new)
    }
}

impl<E: 'static> sealed::Sealed for UnsyncBoxBody<Bytes, E> {
    fn record(&mut self, max_bytes: usize) -> Replayer<Self> {
        record_stream(self, max_bytes, Self::new)
    }
}

#[cfg(feature = "grpc")]
impl sealed::Sealed for tonic::body::Body {
    fn record(&mut self, max_bytes: usize) -> Replayer<Self> {
        record_stream(self, max_bytes, Self::new)
    }
}

#[cfg(feature = "axum")]
impl sealed::Sealed for axum_core::body::Body {
    fn record(&mut self, max_bytes: usize) -> Replayer<Self> {
        record_stream(self, max_bytes, Self::new)
    }
}

fn record_stream<B>(body: &mut B, max_bytes: usize, wrap: fn(Reader<B>) -> B) -> Replayer<B>
where
    B: Body<Data = Bytes> + Default + Send + 'static,
{
    if body.is_end_stream() {
        return Replayer { replay: Box::new(|| Some(B::default())), upload: None };
    }
    let progress = Arc::new(UploadProgress(AtomicU8::new(UploadState::Unread as u8)));
    let recording = Arc::new(Mutex::new(Recording {
        source: std::mem::take(body),
        data: Some(Vec::new()),
        max_bytes,
        trailers: None,
        has_ended: false,
        current_generation: 0,
        progress: progress.clone(),
    }));
    *body = wrap(Reader {
        recording: recording.clone(),
        generation: 0,
        offset: 0,
        has_sent_trailers: false,
    });
    let replay = move || {
        let mut state = lock(&recording);
        state.data.as_ref()?;
        state.current_generation += 1;
        state.progress.set(UploadState::Unread);
        let generation = state.current_generation;
        // `wrap` may call the reader, which takes the lock.
        drop(state);
        Some(wrap(Reader {
            recording: recording.clone(),
            generation,
            offset: 0,
            has_sent_trailers: false,
        }))
    };
    Replayer { replay: Box::new(replay), upload: Some(progress) }
}

struct Recording<B> {
    source: B,
    /// The bytes read from `source`. `None` once they exceed `max_bytes`, or `source` has failed.
    data: Option<Vec<u8>>,
    max_bytes: usize,
    trailers: Option<HeaderMap>,
    has_ended: bool,
    /// Incremented by each replay. Only the reader with this generation may read.
    current_generation: u32,
    progress: Arc<UploadProgress>,
}

impl<B: Body<Data = Bytes> + Unpin> Recording<B> {
    fn poll_source(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let result = Pin::new(&mut self.source).poll_frame(context);
        match &result {
            Poll::Pending => self.progress.set(UploadState::AwaitingClient),
            Poll::Ready(None) => self.has_ended = true,
            Poll::Ready(Some(Err(_))) => {
                self.progress.set(UploadState::Failed);
                self.data = None;
            }
            Poll::Ready(Some(Ok(frame))) => {
                let chunk = frame.data_ref().map_or(&[][..], |chunk| chunk);
                self.data.take_if(|data| data.len() + chunk.len() > self.max_bytes);
                if let Some(data) = &mut self.data {
                    data.extend_from_slice(chunk);
                }
                self.trailers = frame.trailers_ref().cloned();
                self.has_ended = frame.is_trailers();
            }
        }
        result
    }
}

fn lock<B>(recording: &Mutex<Recording<B>>) -> MutexGuard<'_, Recording<B>> {
    recording.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One attempt's body: what has been recorded, and then the rest of the source.
struct Reader<B> {
    recording: Arc<Mutex<Recording<B>>>,
    generation: u32,
    /// The number of bytes that this reader has yielded.
    offset: usize,
    has_sent_trailers: bool,
}

impl<B> Reader<B> {
    fn get_unread_bytes<'a>(&self, recording: &'a Recording<B>) -> &'a [u8] {
        recording.data.as_ref().map_or(&[], |data| &data[self.offset..])
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Reader<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.get_mut();
        let mut recording = lock(&this.recording);
        if this.generation != recording.current_generation {
            // The attempt was abandoned. Ending here would make a truncated body look complete.
            return Poll::Pending;
        }
        if recording.progress.get() != UploadState::Failed {
            recording.progress.set(UploadState::Read);
        }
        let unread_bytes = this.get_unread_bytes(&recording);
        let frame = if !unread_bytes.is_empty() {
            Some(Ok(Frame::data(Bytes::copy_from_slice(unread_bytes))))
        } else if recording.has_ended {
            let trailers = recording.trailers.clone().filter(|_| !this.has_sent_trailers);
            trailers.map(|trailers| Ok(Frame::trailers(trailers)))
        } else {
            std::task::ready!(recording.poll_source(context))
        };
        if let Some(Ok(frame)) = &frame {
            this.offset += frame.data_ref().map_or(0, Bytes::len);
            this.has_sent_trailers |= frame.is_trailers();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let recording = lock(&self.recording);
        self.generation == recording.current_generation
            && self.get_unread_bytes(&recording).is_empty()
            && (recording.trailers.is_none() || self.has_sent_trailers)
            && (recording.has_ended || recording.source.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let recording = lock(&self.recording);
        SizeHint::with_exact(self.get_unread_bytes(&recording).len() as u64)
            + recording.source.size_hint()
    }
}

//! The future that a [`Balance`](crate::Balance) returns.

use std::task::{Context, Poll, ready};
use std::{fmt, pin::Pin};

use compact_ketama::Outcome;
use tower::Service;

use crate::call::{Call, CallResult};
use crate::error::Error;

pin_project_lite::pin_project! {
    /// The response of a [`Balance`](crate::Balance). Dropping it frees its slot, or its position
    /// in the queue.
    pub struct ResponseFuture<S, R>
    where
        S: Service<R>,
    {
        #[pin]
        response: Option<S::Future>,
        call: Call<S, R>,
    }
}

impl<S: Service<R> + Clone, R> ResponseFuture<S, R> {
    #[inline]
    pub(crate) fn new(call: Call<S, R>) -> Self {
        Self { response: None, call }
    }

    /// Unlike `poll`, does not release the slot when the result is ready.
    #[inline]
    pub(crate) fn poll_result(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<CallResult<S, R>> {
        let this = self.project();
        this.call.poll(this.response, context)
    }

    #[inline]
    pub(crate) fn call_mut(self: Pin<&mut Self>) -> &mut Call<S, R> {
        self.project().call
    }
}

impl<S: Service<R> + Clone, R> Future for ResponseFuture<S, R> {
    type Output = Result<S::Response, Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut result = ready!(self.as_mut().poll_result(context));
        let call = self.call_mut();
        // Any other outcome has been reported already.
        call.report_end(Outcome::Success);
        if let Ok(response) = &mut result
            && let Some(keep_lease) = call.settings.keep_lease.clone()
            && let Some((lease, _)) = call.take_lease()
        {
            keep_lease(response, lease);
        }
        call.release();
        Poll::Ready(result)
    }
}

impl<S: Service<R>, R> fmt::Debug for ResponseFuture<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.call.get_node().map(|node| node.name());
        f.debug_struct("ResponseFuture").field("node", &node).finish_non_exhaustive()
    }
}

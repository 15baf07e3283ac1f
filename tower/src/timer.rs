//! A timer that does not allocate until it is set.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::time::{Instant, Sleep, sleep_until};

#[derive(Default)]
pub(crate) struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    /// With `None`, the timer never expires.
    #[inline]
    pub(crate) fn set(&mut self, expiry: Option<Instant>) {
        match (&mut self.0, expiry) {
            (Some(sleep), Some(expiry)) => sleep.as_mut().reset(expiry),
            _ => self.0 = expiry.map(|expiry| Box::pin(sleep_until(expiry))),
        }
    }

    #[inline]
    pub(crate) fn poll_expired(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let Some(sleep) = &mut self.0 else { return Poll::Pending };
        ready!(sleep.as_mut().poll(context));
        Poll::Ready(())
    }
}

/// Returns the earlier instant. `None` means never.
#[inline]
pub(crate) fn get_earlier(first: Option<Instant>, second: Option<Instant>) -> Option<Instant> {
    first.into_iter().chain(second).min()
}

//! An upgraded connection that counts as load.

use std::task::{Context, Poll};
use std::{fmt, io, pin::Pin};

use compact_ketama::Outcome;
use http::Response;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{body::LeasedBody, slot::Slot};
use crate::error::{Error, ErrorKind};

/// A connection to a backend `S`, such as a WebSocket, from [`upgrade`]. It counts as that
/// backend's load until it is dropped.
pub struct Upgraded<S> {
    io: TokioIo<hyper::upgrade::Upgraded>,
    slot: Option<Slot<S>>,
}

/// Takes the connection from a response with status 101. Use it in place of `hyper::upgrade::on`,
/// after which the connection would count as load only until the response is dropped.
///
/// ```no_run
/// use compact_ketama_tower::{HttpBackend, HttpBalance, upgrade};
/// use tower::{BoxError, ServiceExt};
///
/// async fn open_connection(
///     balance: HttpBalance<HttpBackend<String>, String>,
///     request: http::Request<String>,
/// ) -> Result<(), BoxError> {
///     let mut response = balance.oneshot(request).await?;
///     let mut connection = upgrade(&mut response).await?;
///     tokio::io::copy(&mut connection, &mut tokio::io::sink()).await?;
///     Ok(())
/// }
/// ```
///
/// # Errors
///
/// If the response is not an upgrade, or its connection has failed.
pub fn upgrade<B, S>(
    response: &mut Response<LeasedBody<B, S>>,
) -> impl Future<Output = Result<Upgraded<S>, Error>> + use<B, S> {
    let on_upgrade = hyper::upgrade::on(&mut *response);
    let mut slot = response.body_mut().take_slot();
    async move {
        let io = on_upgrade.await.map_err(|error| {
            Error::new(ErrorKind::Backend, slot.as_ref().and_then(Slot::get_backend_name), error)
        })?;
        if let Some(slot) = &mut slot {
            slot.outcome = Outcome::Success;
        }
        Ok(Upgraded { io: TokioIo::new(io), slot })
    }
}

// No field is pinned.
impl<S> Unpin for Upgraded<S> {}

impl<S> AsyncRead for Upgraded<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl<S> AsyncWrite for Upgraded<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, buffer)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

impl<S> fmt::Debug for Upgraded<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = self.slot.as_ref().and_then(Slot::get_backend_name);
        f.debug_struct("Upgraded").field("backend", &backend).finish_non_exhaustive()
    }
}

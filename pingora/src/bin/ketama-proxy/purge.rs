//! Sends purges to caches.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use pingora_core::connectors::{ConnectorOptions, http::Connector};
use pingora_core::{protocols::http::client::HttpSession, upstreams::peer::HttpPeer};
use pingora_http::RequestHeader;
use prometheus::IntCounterVec;
use tokio::sync::SemaphorePermit;

use crate::destination::{Destination, MAX_CONCURRENT_PURGES};
use crate::store::{Position, Purge};
use crate::{purge_log::PurgeLog, roster::Roster, settings::Timeouts};

const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const CATCH_UP_BATCH_LEN: u32 = 256;
/// High enough that a node with random failures is not mistaken for one that refuses a URL.
const MAX_REFUSAL_COUNT: u32 = 16;
/// The linear backoff step between retries, so that a brief fault is not classified as a refusal.
const RETRY_DELAY_STEP: Duration = Duration::from_millis(5);

pub struct Purger {
    pub log: Arc<PurgeLog>,
    pub roster: Roster,
    connector: Connector,
    connection_limit: usize,
    timeouts: Timeouts,
    missed_counter: IntCounterVec,
}

/// A cache's final answer to a purge.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Purged,
    NotFound,
    /// The cache accepts other purges but not this one, so it may keep the stale response.
    Refused,
}

impl Purger {
    /// `connection_limit` applies to all destinations together, but each gets at least one.
    pub fn new(
        log: Arc<PurgeLog>,
        timeouts: Timeouts,
        connection_limit: usize,
        missed_counter: IntCounterVec,
    ) -> Self {
        Self {
            log,
            roster: Roster::default(),
            connector: Connector::new(Some(ConnectorOptions::new(connection_limit))),
            connection_limit,
            timeouts,
            missed_counter,
        }
    }

    /// Sends a purge whose client waits for the answer, for at most the purge timeout.
    pub async fn deliver_for_client(
        &self,
        name: &str,
        destination: &Destination,
        id: Position,
        purge: &Purge,
    ) -> Result<Delivery> {
        // Queue for only half of the timeout. Under overload, a delivery that queued for all of it
        // would be cancelled just after it started, as would every later one.
        let queue_timeout = self.timeouts.purge / 2;
        let delivery = async {
            let _permits = tokio::time::timeout(queue_timeout, self.acquire_permits(destination))
                .await
                .map_err(|_| anyhow!("the purge waited {queue_timeout:?} behind others"))??;
            self.deliver(name, destination, id, purge).await
        };
        self.with_timeout(delivery).await
    }

    /// Limits each destination to its share of `connection_limit`, so that purges do not exhaust
    /// the descriptors that requests need. A destination has `MAX_CONCURRENT_PURGES` permits, so
    /// taking `permit_count` per delivery allows at most `connection_share` concurrent deliveries.
    async fn acquire_permits<'a>(
        &self,
        destination: &'a Destination,
    ) -> Result<SemaphorePermit<'a>> {
        let destination_count = self.roster.get_recipients().len().max(1);
        let connection_share =
            (self.connection_limit / destination_count).clamp(1, MAX_CONCURRENT_PURGES);
        let permit_count = MAX_CONCURRENT_PURGES.div_ceil(connection_share) as u32;
        Ok(destination.purge_permits.acquire_many(permit_count).await?)
    }

    /// Sends one purge immediately, even if earlier purges are pending for `destination`.
    pub async fn deliver(
        &self,
        name: &str,
        destination: &Destination,
        id: Position,
        purge: &Purge,
    ) -> Result<Delivery> {
        if destination.has_confirmed(id) {
            return Ok(if destination.has_refused(id) {
                Delivery::Refused
            } else {
                Delivery::Purged
            });
        }
        let delivery = self.send_until_final(destination, purge).await?;
        if delivery == Delivery::Refused {
            destination.record_refusal(id);
        }
        if destination.confirm(id) && delivery == Delivery::Refused {
            self.report_missed(name, 1, "of a URL that it refuses");
        }
        Ok(delivery)
    }

    pub async fn with_timeout<T>(&self, delivery: impl Future<Output = Result<T>>) -> Result<T> {
        let timeout = self.timeouts.purge;
        let result = tokio::time::timeout(timeout, delivery).await;
        result.map_err(|_| anyhow!("the purge timed out after {timeout:?}"))?
    }

    /// Sends the pending purges up to `last_id`. Blocks while it reads the log.
    pub async fn catch_up(
        &self,
        name: &str,
        destination: &Destination,
        last_id: Position,
    ) -> Result<()> {
        while destination.position() < last_id {
            let purges =
                self.log.store.list_purges_after(destination.position(), CATCH_UP_BATCH_LEN)?;
            // The purges before the first listed one were trimmed from the log.
            let missed_count =
                destination.skip_to(purges.first().map_or(last_id, |(id, _)| id - 1));
            if missed_count > 0 {
                self.report_missed(name, missed_count, "that the log no longer has");
            }
            let pending_purges = purges.into_iter().filter(move |(id, _)| *id <= last_id);
            let deliver = |(id, purge): (Position, Purge)| async move {
                let _permits = self.acquire_permits(destination).await?;
                self.deliver(name, destination, id, &purge).await.map(drop)
            };
            stream::iter(pending_purges)
                .map(Ok)
                .try_for_each_concurrent(MAX_CONCURRENT_PURGES, deliver)
                .await?;
        }
        Ok(())
    }

    fn report_missed(&self, name: &str, count: Position, description: &str) {
        log::error!("node {name:?} has missed purges {description}; empty it");
        self.missed_counter.with_label_values(&[name]).inc_by(count as u64);
    }

    /// A purge counts as refused only if a probe purge succeeds after each of its failures. The URL
    /// is then the cause, and further retries would block all later purges for this destination.
    async fn send_until_final(&self, destination: &Destination, purge: &Purge) -> Result<Delivery> {
        for refusal_count in 0..MAX_REFUSAL_COUNT {
            if refusal_count > 0 {
                tokio::time::sleep(RETRY_DELAY_STEP * refusal_count).await;
            }
            let error = match self.with_timeout(self.send(destination, purge)).await {
                Ok(delivery) => return Ok(delivery),
                Err(error) => error,
            };
            let probe = Purge { host: "ketama.invalid".into(), target: "/".into() };
            if self.with_timeout(self.send(destination, &probe)).await.is_err() {
                return Err(error);
            }
        }
        Ok(Delivery::Refused)
    }

    async fn send(&self, destination: &Destination, purge: &Purge) -> Result<Delivery> {
        let peer =
            destination.create_peer(&self.timeouts).context("its socket's path is invalid")?;
        let mut request = RequestHeader::build("PURGE", &purge.target, None)?;
        request.insert_header("host", &purge.host)?;
        let status = loop {
            let (session, is_reused) = self.connector.get_http_session(&*peer).await?;
            match self.send_request(session, &peer, request.clone()).await {
                // The node had closed this idle connection.
                Err(_) if is_reused => {}
                result => break result?,
            }
        };
        if status.is_success() {
            return Ok(Delivery::Purged);
        }
        // Caches return 404 or 412 for an uncached URL, and 400 or 414 for an invalid one.
        ensure!(matches!(status.as_u16(), 400 | 404 | 412 | 414), "it answered {status}");
        Ok(Delivery::NotFound)
    }

    /// Returns the connection to the pool, so that a long backlog does not exhaust ephemeral ports.
    async fn send_request(
        &self,
        mut session: HttpSession,
        peer: &HttpPeer,
        request: RequestHeader,
    ) -> Result<StatusCode> {
        session.write_request_header(Box::new(request)).await?;
        session.finish_request_body().await?;
        session.read_response_header().await?;
        let status = session.response_header().context("it sent no response")?.status;
        while session.read_response_body().await?.is_some() {}
        self.connector.release_http_session(session, peer, Some(POOL_IDLE_TIMEOUT)).await;
        Ok(status)
    }
}

//! Applies each version of the fleet document, from a file or from etcd, to the router.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use compact_ketama::Applied;
use compact_ketama::config::{Fleet, Format};

use crate::endpoint::{self, Endpoint, resolve_with_system};
use crate::{shared::Shared, store::StoredFleet};

/// How often a rejected document is retried. An allocation may have failed, or the nodes that the
/// document removes may have been ejected since.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// How often the fleet is saved again, to update the timestamp that marks it as in use.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

struct Rejection {
    document: Vec<u8>,
    rejected_at: Instant,
}

pub struct Follower {
    shared: Arc<Shared>,
    /// The key of the last good fleet in the store.
    source: String,
    format: Format,
    /// The document that `fleet` was parsed from. `None` if `fleet` was restored from the store or
    /// only partly updated.
    active_document: Option<Vec<u8>>,
    fleet: Fleet,
    /// False if `fleet` is empty or was last in use over an hour ago. Such a fleet is no baseline
    /// for the removal check.
    is_current: bool,
    /// The names of added nodes that have not been written to the store yet.
    unsaved_joined_names: Vec<String>,
    next_save_at: Instant,
    last_rejection: Option<Rejection>,
    /// Kept so that a persistent error is logged and counted only once.
    last_error: Option<String>,
}

impl Follower {
    /// Restores the last good fleet of `source`. The extension of `source` selects the format.
    pub fn new(shared: Arc<Shared>, source: &Path) -> Result<Self> {
        let format = Format::from_path(source);
        let source = source.display().to_string();
        let mut follower = Self {
            shared,
            format: format.with_context(|| source.clone())?,
            source,
            active_document: None,
            fleet: Fleet::default(),
            is_current: false,
            unsaved_joined_names: Vec::new(),
            next_save_at: Instant::now(),
            last_rejection: None,
            last_error: None,
        };
        if let Err(error) = follower.restore_fleet() {
            log::error!("cannot restore the last good fleet: {error:#}");
        }
        Ok(follower)
    }

    /// Applies the stored fleet twice, first with the recently joined nodes drained. The router
    /// then treats them as returning from a drain, so they keep filling from their peers and skip
    /// the warm-up.
    fn restore_fleet(&mut self) -> Result<()> {
        let store = &self.shared.purger.log.store;
        let Some(StoredFleet { document, is_recent }) = store.get_fleet(&self.source)? else {
            return Ok(());
        };
        let fleet = Fleet::parse(document, Format::Json)?;
        let recently_joined_names = store.list_recently_joined()?;
        let mut fleet_before_joins = fleet.clone();
        for spec in &mut fleet_before_joins.nodes {
            spec.drained |= spec.node().is_some_and(|node| {
                recently_joined_names.binary_search(&node.name().into()).is_ok()
            });
        }
        self.apply_fleet(fleet_before_joins)?;
        self.apply_fleet(fleet)?;
        self.is_current = is_recent;
        Ok(())
    }

    pub fn has_fleet(&self) -> bool {
        !self.fleet.nodes.is_empty()
    }

    /// Handles the latest read of the source. After any error, the last good fleet stays active.
    pub fn handle_read(&mut self, read_result: Result<Vec<u8>>) {
        if self.is_current && self.next_save_at <= Instant::now() {
            self.save_fleet();
        }
        let result = match read_result {
            Ok(content) if Some(&content) == self.active_document.as_ref() => Ok(()),
            Ok(content) if self.was_recently_rejected(&content) => return,
            Ok(content) => self.apply_document(content),
            Err(error) => Err(error),
        };
        let metrics = &self.shared.metrics;
        let error_message = result.err().map(|error| format!("{error:#}"));
        if error_message != self.last_error {
            if let Some(message) = &error_message {
                log::error!("keeping the last good fleet: {message}");
                metrics.fleet_errors.inc();
            } else {
                log::info!("caught up with the fleet");
            }
        }
        if error_message.is_none() {
            self.last_rejection = None;
        }
        metrics.fleet_stale.set(error_message.is_some().into());
        self.last_error = error_message;
    }

    fn was_recently_rejected(&self, content: &[u8]) -> bool {
        self.last_rejection.as_ref().is_some_and(|Rejection { document, rejected_at }| {
            document == content && rejected_at.elapsed() < RETRY_INTERVAL
        })
    }

    pub fn apply_document(&mut self, content: Vec<u8>) -> Result<()> {
        let result = Fleet::parse(&content, self.format)
            .map_err(Error::from)
            .and_then(|fleet| self.validate_and_apply(fleet));
        match result {
            Ok(()) => self.active_document = Some(content),
            Err(_) => {
                self.last_rejection =
                    Some(Rejection { document: content, rejected_at: Instant::now() })
            }
        }
        result
    }

    /// Applies `fleet`, unless it fails the removal check. In that case only its migration
    /// percentages are applied, so that a rollback is never blocked.
    fn validate_and_apply(&mut self, fleet: Fleet) -> Result<()> {
        let removal_check = fleet.check_removals(&self.shared.router.snapshot());
        let is_check_enforced = self.is_current && !self.shared.settings.allow_abrupt_removals;
        let removal_error = match removal_check {
            Err(error) if is_check_enforced => error,
            _ => return self.apply_and_save(fleet),
        };
        if let (Some(active_migration), Some(mut migration)) =
            (&self.fleet.migration, fleet.migration)
        {
            migration.to = active_migration.to;
            let mut updated_fleet = self.fleet.clone();
            updated_fleet.migration = Some(migration);
            self.apply_and_save(updated_fleet)?;
        }
        Err(Error::from(removal_error).context("held back, unless `allow_abrupt_removals` is set"))
    }

    fn apply_and_save(&mut self, fleet: Fleet) -> Result<()> {
        let had_fleet = self.has_fleet();
        let applied = self.apply_fleet(fleet)?;
        if had_fleet {
            self.unsaved_joined_names.extend(applied.added);
        }
        self.is_current = true;
        self.save_fleet();
        Ok(())
    }

    fn save_fleet(&mut self) {
        self.next_save_at = Instant::now() + SAVE_INTERVAL;
        match self.shared.purger.log.store.save_fleet(
            &self.source,
            &self.fleet,
            &self.unsaved_joined_names,
        ) {
            Ok(()) => self.unsaved_joined_names.clear(),
            Err(error) => log::error!("cannot store the fleet for a restart: {error:#}"),
        }
    }

    fn apply_fleet(&mut self, fleet: Fleet) -> Result<Applied> {
        let Shared { router, metrics, .. } = &*self.shared;
        let applied =
            fleet.apply_with(router, |spec, _| Endpoint::new(spec.addr(), &resolve_with_system))?;
        self.fleet = fleet;
        self.active_document = None;
        let snapshot = router.snapshot();
        // Register the counters now, so that a node with no requests is exported as 0.
        for node in endpoint::iter_nodes(&snapshot) {
            metrics.get_request_counters(node);
        }
        for name in &applied.removed {
            metrics.remove_node(name);
        }
        // The purge worker retries this, and logs a persistent error.
        let _ = self.shared.synchronize_roster();
        if !applied.is_empty() {
            log::info!("serving fleet {}: {applied}", snapshot.fingerprint());
        }
        Ok(applied)
    }
}

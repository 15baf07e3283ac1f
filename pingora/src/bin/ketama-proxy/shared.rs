//! The state that the listeners and the background services share.

use std::time::Instant;

use compact_ketama::Router;

use crate::{
    endpoint::SharedEndpoint, metrics::Metrics, purge::Purger, rules::Rules, settings::Settings,
};

pub struct Shared {
    pub settings: Settings,
    pub router: Router<SharedEndpoint>,
    pub rules: Rules,
    pub metrics: Metrics,
    pub purger: Purger,
    /// The epoch of the `now` values that are passed to the router.
    pub started_at: Instant,
}

impl Shared {
    /// Updates the purge roster from the current fleet. Blocks on the store.
    pub fn synchronize_roster(&self) -> anyhow::Result<()> {
        self.purger.roster.synchronize(&self.purger.log.store, || self.router.snapshot())
    }
}

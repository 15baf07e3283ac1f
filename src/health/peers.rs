//! How much a failure counts, given how the node's peers are doing.
//!
//! The penalty is log₂((1 + p) ÷ 2p), at most 4, where p is the healthy peers' recent failure rate.
//! That makes the score a sequential test of whether the node fails half of the requests that its
//! peers would serve. It is 4 while they succeed, 1.6 when a fifth of all requests fail, and 0
//! when all do.

use super::node_state::NodeState;
use super::rules::{MAX_PENALTY, SCORE_UNIT};

/// At most 1 in `EJECTION_CAP_DIVISOR` nodes is ejected for failures while it still responds.
const EJECTION_CAP_DIVISOR: u32 = 10;

#[derive(Default)]
pub(super) struct PeerSummary {
    healthy_count: u32,
    ejected_count: u32,
    /// The sum of the healthy peers' failure rates, where `u16::MAX` is 100%.
    failure_rate_sum: u32,
}

impl PeerSummary {
    /// `node` is left out of `sample`, as are drained nodes.
    pub(super) fn new<'a>(
        node: &NodeState,
        sample: impl Iterator<Item = &'a NodeState>,
        get_failure_rate: impl Fn(&NodeState) -> u16,
    ) -> Self {
        let mut summary = Self::default();
        for peer in sample.filter(|&peer| !std::ptr::eq(peer, node) && !peer.is_drained()) {
            if peer.is_ejected() {
                summary.ejected_count += 1;
            } else {
                summary.healthy_count += 1;
                summary.failure_rate_sum += u32::from(get_failure_rate(peer));
            }
        }
        summary
    }

    /// With no healthy peer there is no better node, and the penalty is 0.
    pub(super) fn compute_penalty(&self) -> u16 {
        if self.healthy_count == 0 {
            return 0;
        }
        let rate = self.failure_rate_sum as f32 / self.healthy_count as f32 / f32::from(u16::MAX);
        let penalty = ((1.0 + rate) / (2.0 * rate)).log2() * f32::from(SCORE_UNIT);
        (penalty as u16).min(MAX_PENALTY)
    }

    pub(super) fn is_ejection_cap_reached(&self) -> bool {
        // The 1 is the failing node, which the summary excludes.
        let node_count = self.healthy_count + self.ejected_count + 1;
        self.ejected_count >= (node_count / EJECTION_CAP_DIVISOR).max(1)
    }
}

//! Explains which node a request would select, without starting it.

use std::fmt;

use super::bound::Precision;
use super::scope::Pool;
use super::selector::{Claim, Progress, Selector};
use super::{failover::Failover, policy::Policy, unavailable::Unavailable};
use crate::health::clock::Millis;
use crate::placement::NodeId;
use crate::ring::class::{Class, ClassCursor};
use crate::ring::{member::Member, node_set::NodeSet};

/// Where a request would go now, and why, from
/// [`Route::explain_selection`](crate::Route::explain_selection). It displays as one line.
///
/// ```
/// use std::time::Duration;
/// use compact_ketama::{Kind, Node, Policy, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, ["a", "b"].map(Node::new))?);
/// let route = router.route("/logo.png");
/// route.owner().unwrap().drain();
/// let explanation = route.explain_selection(Policy::default(), Duration::ZERO);
/// assert_eq!(explanation.skipped[0].1.as_str(), "drained");
/// assert_eq!(explanation.selected?.name(), route.walk().last().unwrap().name());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Explanation<'a, T = ()> {
    /// What a first [`acquire`](crate::Attempts::acquire) would give. If that node is ejected, the
    /// request would be its trial, or a last resort.
    pub selected: Result<&'a Member<T>, Unavailable>,
    /// Each node before that one in the key's order, and why it is skipped.
    pub skipped: Vec<(&'a Member<T>, Failover)>,
}

/// A [`Claim`] that takes neither a load slot nor a trial.
struct DryRun;

impl Claim for DryRun {
    type Output = NodeId;

    fn claim(&self, id: NodeId, _: Pool, _: impl Fn(u32) -> bool) -> Option<NodeId> {
        Some(id)
    }
}

impl<'a, T> Explanation<'a, T> {
    pub(crate) fn new(class: Class<'a, T>, hash: u32, policy: &Policy, now: Millis) -> Self {
        let Some(owner) = class.first(hash) else {
            return Self {
                selected: Err(Unavailable::for_empty_class(class.eligibility)),
                skipped: Vec::new(),
            };
        };
        // A real request would eject an unresponsive node when it reached it.
        let is_responsive = |node: &Member<T>| {
            !node.state.has_overdue_attempts(&policy.health, now)
                || node
                    .create_monitor(&policy.health)
                    .check_unresponsive(class.get_peers(), now)
                    .is_none()
        };
        let precision = Precision::Sampled;
        let selector = Selector {
            class,
            hash,
            policy,
            now,
            tried_nodes: None,
            is_allowed: is_responsive,
            precision,
        };
        let selected = selector.select(owner, &mut Progress::default(), &DryRun);

        let mut skipped = Vec::new();
        let mut seen_nodes = NodeSet::default();
        let mut cursor = ClassCursor::default();
        while let Some(id) = class.find(hash, &mut cursor, |id| !seen_nodes.contains(id))
            && Ok(id) != selected
            && (policy.failover || id == owner)
        {
            seen_nodes.insert(id);
            let reason = match selector.get_skip_reason(id) {
                // Here only `is_responsive` excludes nodes.
                Failover::Excluded => Failover::Ejected,
                reason => reason,
            };
            skipped.push((class.ring.get_member(id), reason));
        }
        Self { selected: selected.map(|id| class.ring.get_member(id)), skipped }
    }
}

impl<T> fmt::Display for Explanation<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.selected {
            Ok(node) => write!(f, "{:?}", node.name())?,
            Err(error) => write!(f, "{error}")?,
        }
        for (index, (node, reason)) in self.skipped.iter().enumerate() {
            let separator = if index == 0 { "; skipped" } else { "," };
            write!(f, "{separator} {:?} ({})", node.name(), reason.as_str())?;
        }
        Ok(())
    }
}

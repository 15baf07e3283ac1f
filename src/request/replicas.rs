//! Selects several nodes for one key.

use std::fmt;
use std::time::Duration;

use smallvec::SmallVec;

use super::policy::Policy;
use super::replica_set::{ReplicaList, ReplicaSet, Shortfall};
use crate::health::clock::Millis;
use crate::placement::NodeId;
use crate::ring::class::ClassCursor;
use crate::ring::{domains::Spread, member::Member, walk::Walk};

type NodePredicate<'f, T> = &'f dyn Fn(&Member<T>) -> bool;
type CompatibilityPredicate<'f, T> = &'f dyn Fn(&[&Member<T>], &Member<T>) -> bool;

/// A request for several nodes, from [`Walk::replicas`].
///
/// Each replica is the first node in the key's order that is not chosen yet and qualifies. The
/// search stops as soon as none can. Up to four replicas allocate nothing.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring, Spread};
///
/// let nodes = [("a", "east"), ("b", "east"), ("c", "west")];
/// let ring = Ring::new(Kind::V1, nodes.map(|(name, zone)| Node::new(name).with_zone(zone)))?;
///
/// let pair = ring.walk("order:17").replicas(2).spread(Spread::Zone).strict()?;
/// assert_ne!(pair[0].zone(), pair[1].zone());
///
/// let three = ring.walk("order:17").replicas(3).spread(Spread::Zone).best_effort();
/// assert_eq!(three.len(), 3);
/// assert_eq!(three.shortfall().unwrap().qualified(), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "no node is chosen until `strict` or `best_effort`"]
pub struct Replicas<'a, 'f, T = ()> {
    walk: Walk<'a, T>,
    count: usize,
    spread: Option<Spread>,
    node_predicates: SmallVec<NodePredicate<'f, T>, 1>,
    compatibility_predicates: SmallVec<CompatibilityPredicate<'f, T>, 1>,
    health: Option<HealthFilter>,
}

/// The arguments of [`Replicas::healthy`].
#[derive(Clone, Copy)]
struct HealthFilter {
    policy: Policy,
    now: Millis,
}

impl<'a, T> Walk<'a, T> {
    /// Chooses `count` of the nodes that this walk has not yielded yet.
    #[inline]
    pub fn replicas<'f>(self, count: usize) -> Replicas<'a, 'f, T> {
        Replicas {
            walk: self,
            count,
            spread: None,
            node_predicates: SmallVec::new(),
            compatibility_predicates: SmallVec::new(),
            health: None,
        }
    }
}

impl<'a, 'f, T> Replicas<'a, 'f, T> {
    /// Spreads the replicas over zones or hosts.
    #[inline]
    pub fn spread(self, spread: Spread) -> Self {
        Self { spread: Some(spread), ..self }
    }

    /// Qualifies a node only if `compatible(chosen_nodes, node)` is true. The predicate may be
    /// called more than once for a node. If you give several predicates, all apply.
    #[inline]
    pub fn such_that(mut self, compatible: CompatibilityPredicate<'f, T>) -> Self {
        self.compatibility_predicates.push(compatible);
        self
    }

    /// Never chooses a node for which `allowed` is false, even to fill a shortfall. If you give
    /// several predicates, all apply.
    #[inline]
    pub fn among(mut self, allowed: NodePredicate<'f, T>) -> Self {
        self.node_predicates.push(allowed);
        self
    }

    /// Skips ejected and drained nodes, as [`Attempts`](crate::Attempts) would.
    ///
    /// An ejected node is chosen when its trial is due, or when too few others qualify. Report the
    /// outcomes with [`Ring::report`](crate::Ring::report), which has an example.
    #[inline]
    pub fn healthy(self, policy: Policy, now: Duration) -> Self {
        Self { health: Some(HealthFilter { policy, now: now.into() }), ..self }
    }

    /// Returns exactly the requested number of replicas.
    ///
    /// # Errors
    ///
    /// If too few nodes qualify.
    #[inline(always)]
    pub fn strict(self) -> Result<ReplicaSet<'a, T>, Shortfall> {
        if let Some(set) = self.select_unconstrained() {
            return Ok(set);
        }
        let set = self.search_replicas(false);
        set.shortfall().map_or(Ok(set), Err)
    }

    /// Returns the nodes that qualify. If they are too few, other nodes follow in the key's order.
    #[inline(always)]
    pub fn best_effort(self) -> ReplicaSet<'a, T> {
        self.select_unconstrained().unwrap_or_else(|| self.search_replicas(true))
    }

    /// The fast path, for a request with no constraints. Returns `None` if a search is needed.
    #[inline(always)]
    fn select_unconstrained(&self) -> Option<ReplicaSet<'a, T>> {
        let has_predicates =
            !self.node_predicates.is_empty() || !self.compatibility_predicates.is_empty();
        let Self { spread: None, health: None, count, .. } = *self else { return None };
        if has_predicates {
            return None;
        }
        let first_nodes = self.walk.peek(count)?;
        let nodes = SmallVec::inline_with_length(first_nodes, count);
        Some(ReplicaSet { nodes, requested: count, qualified: count })
    }

    /// If `fills_shortfall` is set and too few nodes qualify, searches again without the spread and
    /// the compatibility predicates.
    #[cold]
    #[inline(never)]
    fn search_replicas(mut self, fills_shortfall: bool) -> ReplicaSet<'a, T> {
        let mut nodes = SmallVec::new();
        self.select_replicas(&mut nodes);
        let qualified_count = nodes.len();
        if fills_shortfall && qualified_count < self.count {
            self.spread = None;
            self.compatibility_predicates = SmallVec::new();
            self.select_replicas(&mut nodes);
        }
        ReplicaSet { nodes, requested: self.count, qualified: qualified_count }
    }

    /// Appends qualifying nodes to `chosen_nodes`. Round n allows n replicas in each domain (zone
    /// or host).
    #[inline]
    fn select_replicas(&mut self, chosen_nodes: &mut ReplicaList<'a, T>) {
        let domain_count =
            self.spread.map_or(usize::MAX, |spread| self.walk.class.count_domains(spread));
        let round_count = if self.spread == Some(Spread::EvenZones) { usize::MAX } else { 1 };
        let has_last_resort =
            self.health.is_some_and(|filter| filter.policy.health.tolerance.has_last_resort);
        // The second pass, if the policy has a last resort, also accepts ejected nodes.
        let pass_count = if has_last_resort { 2 } else { 1 };
        for is_last_resort in [false, true].into_iter().take(pass_count) {
            for round in 1..=round_count {
                // In the last-resort pass, a zone may already have more than `round` replicas.
                let domain_limit = if is_last_resort { round_count } else { round };
                let target_count = self.count.min(domain_count.saturating_mul(domain_limit));
                self.select_in_order(chosen_nodes, target_count, round, is_last_resort);
                // A later round finds no node unless some zone has reached this round's limit.
                if chosen_nodes.len() == self.count || chosen_nodes.len() < round {
                    break;
                }
            }
        }
    }

    /// Appends nodes in the key's order until `chosen_nodes` has `target_count` nodes, or no node
    /// qualifies. `round` is the maximum number of replicas in one domain.
    fn select_in_order(
        &mut self,
        chosen_nodes: &mut ReplicaList<'a, T>,
        target_count: usize,
        round: usize,
        is_last_resort: bool,
    ) {
        let Walk { class, hash, state } = &mut self.walk;
        while chosen_nodes.len() < target_count {
            let qualifies = |id| {
                let node = class.ring.get_member(id);
                let is_within_domain_limit = |spread| {
                    let get_domain = |id| class.ring.classes().get_domain_id(id, spread);
                    let chosen_ids = chosen_nodes
                        .iter()
                        .filter_map(|&other| class.ring.nodes().element_offset(other));
                    let same_domain_count = chosen_ids
                        .filter(|&other| get_domain(NodeId(other as u32)) == get_domain(id))
                        .count();
                    same_domain_count < round
                };
                let is_usable = |HealthFilter { policy, now }: &HealthFilter| {
                    if is_last_resort {
                        !node.is_drained()
                    } else {
                        node.state.is_available(*hash, &policy.health, *now)
                    }
                };
                self.spread.is_none_or(is_within_domain_limit)
                    && self.health.as_ref().is_none_or(is_usable)
                    && self.node_predicates.iter().all(|is_allowed| is_allowed(node))
                    && self
                        .compatibility_predicates
                        .iter()
                        .all(|is_compatible| is_compatible(chosen_nodes, node))
            };
            let Some(id) = state.next(*class, *hash, qualifies) else { break };
            let node = class.ring.get_member(id);
            if let Some(HealthFilter { policy, now }) = &self.health
                && node.create_monitor(&policy.health).claim_trial(*now).is_none()
                && !is_last_resort
            {
                // Another request has claimed the trial. The node may still be a last resort.
                state.seen.remove_latest();
                continue;
            }
            chosen_nodes.push(node);
            if !self.compatibility_predicates.is_empty() {
                // `chosen_nodes` has changed, so a predicate may now accept a node that it
                // rejected.
                state.cursor = ClassCursor::default();
            }
        }
        state.cursor = ClassCursor::default();
    }
}

impl<T> fmt::Debug for Replicas<'_, '_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replicas")
            .field("count", &self.count)
            .field("spread", &self.spread)
            .finish_non_exhaustive()
    }
}

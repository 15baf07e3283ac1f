//! Finds the node for one attempt: the first in the key's order that is healthy, warm and not full.

use smallvec::SmallVec;

use super::bound::{Bound, Precision};
use super::policy::{LoadBound, MAX_CANDIDATE_COUNT, Policy};
use super::scope::{Pool, Scope};
use super::{failover::Failover, spill::find_start_tier, unavailable::Unavailable};
use crate::health::{clock::Millis, events::Health};
use crate::placement::{NodeFilter, NodeId};
use crate::ring::class::{Class, ClassCursor};
use crate::ring::{member::Member, node_set::NodeSet};

/// The maximum number of passes over a scope. A request makes another pass only if a node was
/// ejected or became full during the last one.
const MAX_PASS_COUNT: usize = 64;

/// The position at which a search stopped, from which the next can resume.
#[derive(Default)]
pub(super) struct Progress {
    scope_index: usize,
    cursor: ClassCursor,
}

/// What a search does with the node that it finds.
pub(super) trait Claim {
    type Output;

    /// Claims node `id`, if `has_room` accepts its load. Returning `None` repeats the search.
    fn claim(&self, id: NodeId, pool: Pool, has_room: impl Fn(u32) -> bool)
    -> Option<Self::Output>;
}

/// Why no node was selected from a scope.
#[derive(PartialEq)]
enum ScopeError {
    /// The scope has no usable node.
    Empty,
    /// Every usable node is at its cap or its load bound.
    Full,
}

/// A node that [`Selector::find_least_loaded`] compares.
#[derive(Clone, Copy)]
struct Candidate {
    id: NodeId,
    load: u64,
    weight: u64,
}

/// Searches for a node without changing any state. A [`Claim`] then acquires the node.
pub(super) struct Selector<'a, T, F> {
    pub(super) class: Class<'a, T>,
    pub(super) hash: u32,
    pub(super) policy: &'a Policy,
    pub(super) now: Millis,
    /// The nodes of the request's earlier attempts; `None` for a first attempt.
    pub(super) tried_nodes: Option<&'a NodeSet>,
    pub(super) is_allowed: F,
    pub(super) precision: Precision,
}

impl<'a, T, F: Fn(&Member<T>) -> bool> Selector<'a, T, F> {
    /// The fast path: nearly always, the owner is healthy and takes the first attempt.
    #[inline(always)]
    pub(super) fn select_owner<C: Claim>(&self, owner: NodeId, claim: &C) -> Option<C::Output> {
        let node = self.class.ring.get_member(owner);
        let is_ready = self.tried_nodes.is_none()
            && !node.profile.is_drained
            && node.state.is_up()
            && !self.is_warming(node)
            && (self.is_allowed)(node)
            && (self.policy.candidate_count == 1 || node.in_flight() == 0)
            && find_start_tier(self.class, self.hash) == 0;
        if !is_ready {
            return None;
        }
        claim.claim(owner, Pool::Healthy, |load| {
            let is_within_bound =
                |bound: LoadBound| bound.always_admits(load) || self.owner_has_room(node, load);
            load < node.profile.max_in_flight && self.policy.bound.is_none_or(is_within_bound)
        })
    }

    /// Checks the owner against the load bound of tier 0. The key starts at that tier, so the tier
    /// has a node, and therefore contains the owner.
    #[inline(never)]
    fn owner_has_room(&self, owner: &Member<T>, load: u32) -> bool {
        let scope = Scope::new(self.class, 0, Pool::Healthy);
        has_room(owner, load, &self.create_bound(&scope, self.precision))
    }

    /// The slow path: searches the scopes from `progress` on. If a resumed search finds no node, it
    /// restarts from the first scope.
    #[inline(never)]
    pub(super) fn select<C: Claim>(
        &self,
        owner: NodeId,
        progress: &mut Progress,
        claim: &C,
    ) -> Result<C::Output, Unavailable> {
        let start_tier = self.get_start_tier(owner);
        if let Some(output) = self.select_trial_before(start_tier, claim) {
            return Ok(output);
        }
        let is_resumed = progress.scope_index > 0;
        let result = self.search_scopes(start_tier, progress.scope_index, |scope_index, scope| {
            if progress.scope_index != scope_index {
                *progress = Progress { scope_index, cursor: ClassCursor::default() };
            }
            self.select_in(scope, owner, &mut progress.cursor, claim)
        });
        if result.is_err() && is_resumed {
            *progress = Progress::default();
            return self.select(owner, progress, claim);
        }
        result
    }

    /// Returns `Ok` if some usable node is under its cap.
    pub(super) fn check_availability(&self, owner: NodeId) -> Result<(), Unavailable> {
        self.search_scopes(self.get_start_tier(owner), 0, |_, scope| self.check_scope(scope, owner))
    }

    /// Returns the reason for which a request skipped, or would skip, node `id`.
    pub(super) fn get_skip_reason(&self, id: NodeId) -> Failover {
        let node = self.class.ring.get_member(id);
        let is_spilled = || self.class.find_tier(id) < find_start_tier(self.class, self.hash);
        let has_candidates = self.policy.candidate_count > 1;
        match node.health() {
            Health::Drained => Failover::Drained,
            Health::Ejected => Failover::Ejected,
            Health::Up if !(self.is_allowed)(node) => Failover::Excluded,
            Health::Up if !self.policy.failover => Failover::Full,
            Health::Up if is_spilled() => Failover::Spilled,
            Health::Up if !self.admits_key(id, self.policy.warm_up_ms) => Failover::Warming,
            Health::Up if has_candidates && is_under_cap(node) => Failover::MoreLoaded,
            Health::Up => Failover::Full,
        }
    }

    fn get_start_tier(&self, owner: NodeId) -> usize {
        if self.policy.failover {
            find_start_tier(self.class, self.hash)
        } else {
            self.class.find_tier(owner)
        }
    }

    /// Searches the healthy nodes of each tier from `start_tier` on, wrapping around, and then the
    /// tiers' ejected nodes. Ejected nodes are not searched if there are healthy nodes that are
    /// merely full.
    fn search_scopes<R>(
        &self,
        start_tier: usize,
        first_scope_index: usize,
        mut search: impl FnMut(usize, &Scope<'a, T>) -> Result<R, ScopeError>,
    ) -> Result<R, Unavailable> {
        let tier_count = self.class.count_tiers();
        let searched_tier_count = if self.policy.failover { tier_count } else { 1 };
        let pool_count = if self.policy.health.tolerance.has_last_resort { 2 } else { 1 };
        let mut is_full = false;
        // The first `searched_tier_count` scopes are healthy pools. The rest are last-resort pools.
        for scope_index in first_scope_index..pool_count * searched_tier_count {
            if scope_index == searched_tier_count && is_full {
                break;
            }
            let scope = if scope_index < searched_tier_count {
                let unwrapped_tier = start_tier + scope_index;
                let tier = if unwrapped_tier < tier_count {
                    unwrapped_tier
                } else {
                    unwrapped_tier - tier_count
                };
                Scope::new(self.class, tier, Pool::Healthy)
            } else {
                let tier = if self.policy.failover {
                    scope_index - searched_tier_count
                } else {
                    start_tier
                };
                Scope::new(self.class, tier, Pool::LastResort)
            };
            match search(scope_index, &scope) {
                Ok(output) => return Ok(output),
                Err(error) => is_full |= error == ScopeError::Full,
            }
        }
        if is_full {
            Err(Unavailable::Overloaded)
        } else if self.tried_nodes.is_some() {
            Err(Unavailable::AllTried)
        } else {
            Err(Unavailable::AllDown)
        }
    }

    /// Claims the trial of the key's first node in a tier before `start_tier`, if one is due.
    /// Otherwise a tier with no healthy node would get no request, and never recover.
    fn select_trial_before<C: Claim>(&self, start_tier: usize, claim: &C) -> Option<C::Output> {
        if !self.policy.failover {
            return None;
        }
        (0..start_tier).find_map(|tier| {
            let scope = Scope::new(self.class, tier, Pool::Healthy);
            let is_in_tier = |id| scope.contains(id) && !self.class.is_drained(id);
            let id = scope.class.find(self.hash, &mut ClassCursor::default(), is_in_tier)?;
            let node = self.class.ring.get_member(id);
            if !node.state.is_ejected() || !self.is_usable(id, &scope) {
                return None;
            }
            claim.claim(id, Pool::Healthy, |load| load < node.profile.max_in_flight)
        })
    }

    #[inline(always)]
    fn select_in<C: Claim>(
        &self,
        scope: &Scope<'a, T>,
        owner: NodeId,
        cursor: &mut ClassCursor,
        claim: &C,
    ) -> Result<C::Output, ScopeError> {
        let mut precision =
            if self.tried_nodes.is_some() { Precision::Sampled } else { self.precision };
        for _ in 0..MAX_PASS_COUNT {
            let bound = self.create_bound(scope, precision);
            let has_slot = |id| {
                let node = self.class.ring.get_member(id);
                has_room(node, node.in_flight(), &bound)
            };
            let is_selectable = |id| self.is_usable(id, scope) && has_slot(id);
            let found_id = if self.policy.failover {
                let least_loaded_id = self.find_least_loaded(scope, has_slot);
                least_loaded_id.or_else(|| self.find_first_admitting(scope, cursor, is_selectable))
            } else {
                Some(owner).filter(|&owner| is_selectable(owner))
            };

            if let Some(id) = found_id {
                let node = self.class.ring.get_member(id);
                if let Some(output) =
                    claim.claim(id, scope.pool, |load| has_room(node, load, &bound))
                {
                    return Ok(output);
                }
            } else {
                self.check_scope(scope, owner)?;
                if !self.policy.failover {
                    break;
                }
            }
            // With a complete, current sum, some node is always within the bound.
            precision = Precision::Complete;
            *cursor = ClassCursor::default();
        }
        Err(ScopeError::Full)
    }

    fn check_scope(&self, scope: &Scope<'a, T>, owner: NodeId) -> Result<(), ScopeError> {
        // With failover, check all the nodes of the scope. Without it, check only the owner.
        let all_ids = scope.class.iter_ids().take_while(|_| self.policy.failover);
        let ids = all_ids.chain((!self.policy.failover).then_some(owner));
        let mut usable_ids = ids.filter(|&id| self.is_usable(id, scope)).peekable();
        if usable_ids.peek().is_none() {
            return Err(ScopeError::Empty);
        }
        if usable_ids.any(|id| is_under_cap(self.class.ring.get_member(id))) {
            Ok(())
        } else {
            Err(ScopeError::Full)
        }
    }

    /// Of the key's first usable nodes, the one that has a slot and the least load for its weight.
    #[inline(always)]
    fn find_least_loaded(&self, scope: &Scope<'a, T>, has_slot: impl NodeFilter) -> Option<NodeId> {
        if self.policy.candidate_count == 1 {
            return None;
        }
        let is_usable = |id| self.is_usable(id, scope);
        let warmest_ms = self.get_warmest_ms(scope, is_usable);
        let mut candidate_ids = SmallVec::<NodeId, MAX_CANDIDATE_COUNT>::new();
        let mut cursor = ClassCursor::default();
        let mut best_candidate: Option<Candidate> = None;
        for _ in 0..self.policy.candidate_count {
            let is_next = |id| {
                !candidate_ids.contains(&id) && is_usable(id) && self.admits_key(id, warmest_ms)
            };
            let Some(id) = scope.class.find(self.hash, &mut cursor, is_next) else { break };
            candidate_ids.push(id);
            let node = self.class.ring.get_member(id);
            let load = u64::from(node.in_flight());
            let weight = u64::from(node.weight());
            // Compares load ÷ weight by cross-multiplying.
            let is_better =
                best_candidate.is_none_or(|best| load * best.weight < best.load * weight);
            if is_better && has_slot.includes(id) {
                best_candidate = Some(Candidate { id, load, weight });
            }
        }
        best_candidate.map(|candidate| candidate.id)
    }

    /// The first selectable node whose warm-up admits the key.
    fn find_first_admitting(
        &self,
        scope: &Scope<'a, T>,
        cursor: &mut ClassCursor,
        is_selectable: impl NodeFilter,
    ) -> Option<NodeId> {
        let first_id = scope.class.find(self.hash, cursor, is_selectable)?;
        if self.admits_key(first_id, self.policy.warm_up_ms) {
            return Some(first_id);
        }
        let warmest_ms = self.get_warmest_ms(scope, is_selectable);
        let is_admitting = |id| is_selectable.includes(id) && self.admits_key(id, warmest_ms);
        scope.class.find(self.hash, &mut ClassCursor::default(), is_admitting)
    }

    /// Returns the warm-up progress of the warmest node that `filter` includes. Weights are
    /// relative, so that node counts as fully warm. Otherwise, in a fleet of equally cold nodes,
    /// keys would leave their owners for nodes that are no warmer.
    #[inline]
    fn get_warmest_ms(&self, scope: &Scope<'a, T>, filter: impl NodeFilter) -> u32 {
        if self.policy.warm_up_ms == 0 {
            return 0;
        }
        let mut warmest_ms = 0;
        for id in scope.class.iter_ids().filter(|&id| filter.includes(id)) {
            warmest_ms =
                warmest_ms.max(self.get_warm_up_progress_ms(self.class.ring.get_member(id)));
            if warmest_ms == self.policy.warm_up_ms {
                break;
            }
        }
        warmest_ms
    }

    #[inline(always)]
    fn admits_key(&self, id: NodeId, fully_warm_ms: u32) -> bool {
        let node = self.class.ring.get_member(id);
        fully_warm_ms == 0
            || node.admits_key(self.hash, self.policy.warm_up_ms, fully_warm_ms, self.now)
    }

    #[inline(always)]
    fn get_warm_up_progress_ms(&self, node: &Member<T>) -> u32 {
        node.state.ramp.get_progress_ms(self.policy.warm_up_ms, self.now)
    }

    #[inline(always)]
    fn is_warming(&self, node: &Member<T>) -> bool {
        self.policy.warm_up_ms != 0 && self.get_warm_up_progress_ms(node) < self.policy.warm_up_ms
    }

    #[inline(always)]
    fn is_usable(&self, id: NodeId, scope: &Scope<'a, T>) -> bool {
        let node = self.class.ring.get_member(id);
        let rules = &self.policy.health;
        let is_in_pool = if scope.pool == Pool::LastResort {
            !node.state.is_drained()
        } else if self.tried_nodes.is_some() && rules.tolerance.may_blame_request {
            // The request itself may have caused its earlier failure, so a retry is never a trial.
            node.state.is_up()
        } else {
            node.state.is_available(self.hash, rules, self.now)
        };
        is_in_pool
            && !node.profile.is_drained
            && scope.contains(id)
            && !self.tried_nodes.is_some_and(|tried_nodes| tried_nodes.contains(id))
            && (self.is_allowed)(node)
    }

    /// Each tier has its own bound, because a preferred tier carries more than its share of load.
    #[inline(always)]
    fn create_bound(
        &self,
        scope: &Scope<'a, T>,
        precision: Precision,
    ) -> Option<Bound<'a, T, impl NodeFilter>> {
        let limit = self.policy.bound?;
        let is_counted =
            move |id| self.is_usable(id, scope) && is_under_cap(self.class.ring.get_member(id));
        Some(Bound::new(limit, scope, is_counted, precision, self.now))
    }
}

pub(super) fn is_under_cap<T>(node: &Member<T>) -> bool {
    node.profile.max_in_flight == u32::MAX || node.in_flight() < node.profile.max_in_flight
}

#[inline(always)]
fn has_room<T>(node: &Member<T>, load: u32, bound: &Option<Bound<'_, T, impl NodeFilter>>) -> bool {
    load < node.profile.max_in_flight
        && bound.as_ref().is_none_or(|bound| bound.has_room(load, node.weight()))
}

//! The attempts of one request: failover, subject to health, warm-up and load.

use std::{fmt, mem::take, time::Duration};

use super::bound::Precision;
use super::holder::RingHolder;
use super::lease::{Lease, release};
use super::peer::PeerSearch;
use super::scope::Pool;
use super::selection::{AttemptStarter, Selection};
use super::selector::{Claim, Progress, Selector, is_under_cap};
use super::{failover::Failover, policy::Policy, unavailable::Unavailable};
use crate::health::{clock::Millis, outcome::Outcome};
use crate::key::Key;
use crate::placement::NodeId;
use crate::ring::node_set::NodeSet;
use crate::ring::{Ring, class::Class, eligibility::Eligibility, member::Member};

/// The number of attempts that search from the start of the key's order, where a full node may have
/// capacity again. Later attempts resume the previous search, so that trying every node costs one
/// walk.
const RESTARTING_ATTEMPT_COUNT: u32 = 4;

/// One request's attempts, each on the best node that it has not tried.
///
/// It comes from [`Route::attempts`](crate::Route::attempts) or [`Ring::attempts`]. It is also a
/// load guard: the request counts as load on the latest node until the next attempt, or until this
/// value is dropped.
///
/// `now` is the time since any fixed moment, such as the start of the process. Use the same one
/// for all requests.
///
/// ```
/// use std::time::Instant;
/// use compact_ketama::{Kind, Node, Policy, Ring, Router};
///
/// let start = Instant::now();
/// let router = Router::new(Ring::new(Kind::V1, ["a", "b"].map(Node::new))?);
/// let send = |name: &str| name == "b";
///
/// let mut attempts = router.route("/logo.png").attempts(Policy::default());
/// while !send(attempts.acquire(start.elapsed())?.name()) {
///     attempts.failed(start.elapsed());
/// }
/// attempts.succeeded(start.elapsed());
/// assert_eq!(attempts.node().unwrap().in_flight(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "no node is chosen until `acquire`"]
#[doc(alias("retry", "proxy_next_upstream", "redispatch"))]
pub struct Attempts<H: RingHolder> {
    holder: H,
    eligibility: Eligibility,
    hash: u32,
    policy: Policy,
    selection: Option<Selection>,
    preferred_node: Option<PreferredNode>,
    /// Boxed, because few requests make a second attempt.
    retries: Option<Box<Retries>>,
}

#[derive(Clone, Copy)]
struct PreferredNode {
    id: NodeId,
    is_in_other_ring: bool,
}

#[derive(Default)]
struct Retries {
    /// The nodes of the earlier attempts.
    tried_nodes: NodeSet,
    /// The number of earlier attempts.
    attempt_count: u32,
    progress: Progress,
}

impl<T> Ring<T> {
    /// Starts a request that any node may serve, with failover, health and bounded load.
    #[inline]
    pub fn attempts(&self, key: impl Key, policy: Policy) -> Attempts<&Self> {
        Class::from(self).attempts(key, policy)
    }
}

impl<'a, T> Class<'a, T> {
    /// Starts a request that only these nodes may serve.
    #[inline]
    pub fn attempts(self, key: impl Key, policy: Policy) -> Attempts<&'a Ring<T>> {
        let (class, hash) = self.resolve_key(&key);
        Attempts::new(self.ring, class.eligibility, hash, policy)
    }
}

impl<H: RingHolder> Attempts<H> {
    #[inline]
    pub(crate) fn new(holder: H, eligibility: Eligibility, hash: u32, policy: Policy) -> Self {
        Self {
            holder,
            eligibility,
            hash,
            policy,
            selection: None,
            preferred_node: None,
            retries: None,
        }
    }

    /// Makes the first attempt on the node called `name`, which may come from a session cookie or
    /// from your own table.
    ///
    /// The node must be eligible, not ejected, and under its cap. It may be drained, warming up,
    /// over its load bound, or in the other ring of a migration. Any other name is ignored, and the
    /// key's order decides as usual.
    ///
    /// ```
    /// use std::time::Duration;
    /// use compact_ketama::{Change, Kind, Node, Policy, Ring, Router};
    ///
    /// let router = Router::new(Ring::new(Kind::V1, ["a", "b"].map(Node::new))?);
    /// router.update([Change::drain("a")])?;
    /// let route = router.route("session-7");
    /// let mut attempts = route.attempts(Policy::default()).with_preferred_node("a");
    /// assert_eq!(attempts.acquire(Duration::ZERO)?.name(), "a");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias("sticky", "session affinity", "stateful session"))]
    pub fn with_preferred_node(mut self, name: impl AsRef<str>) -> Self {
        let find_in = |class: Class<'_, H::Payload>, is_in_other_ring| {
            let id = class.ring.find_id(name.as_ref()).filter(|&id| class.contains(id))?;
            Some(PreferredNode { id, is_in_other_ring })
        };
        let find_in_other_ring = || find_in(self.holder.other_order()?.class, true);
        self.preferred_node = find_in(self.class(), false).or_else(find_in_other_ring);
        self
    }

    /// Releases the latest node, and acquires the next.
    ///
    /// The next node is the first in the key's order that is healthy, warm and not overloaded. If
    /// no healthy node is left, it is the first ejected one.
    ///
    /// The result borrows `self`. To call other methods while you use the node, get it again from
    /// [`node`](Self::node).
    ///
    /// # Errors
    ///
    /// If no node is available. [`Unavailable`] gives the reason.
    #[inline]
    pub fn acquire(&mut self, now: Duration) -> Result<&Member<H::Payload>, Unavailable> {
        self.acquire_among(now.into(), |_| true, Precision::Cached)
    }

    /// As [`acquire`](Self::acquire), but never takes a node for which `is_allowed` is false. The
    /// predicate may be called more than once for a node.
    ///
    /// # Errors
    ///
    /// As [`acquire`](Self::acquire).
    #[inline]
    pub fn acquire_if(
        &mut self,
        now: Duration,
        is_allowed: impl Fn(&Member<H::Payload>) -> bool,
    ) -> Result<&Member<H::Payload>, Unavailable> {
        self.acquire_among(now.into(), &is_allowed, Precision::Sampled)
    }

    /// Reports what happened to the latest attempt.
    ///
    /// Report a success as soon as a good response starts. If the response is then interrupted, or
    /// its client disconnects, report that too. Any other second report is ignored.
    ///
    /// An ejected node's trial passes when its attempt ends after a success: at the next
    /// [`acquire`](Self::acquire), or when these attempts or their [`Lease`] are dropped.
    #[inline(always)]
    pub fn report_outcome(&mut self, outcome: Outcome, now: Duration) {
        let Some(selection) = &mut self.selection else { return };
        let class = get_class(&self.holder, self.eligibility, selection.is_in_other_ring);
        let monitor = class.ring.get_member(selection.node_id).create_monitor(&self.policy.health);
        let attempt = &mut selection.attempt;
        monitor.record_outcome(attempt, outcome, Some(self.hash), class.get_peers(), now.into());
    }

    /// Reports [`Outcome::Success`]: a good response has started.
    #[inline]
    pub fn succeeded(&mut self, now: Duration) {
        self.report_outcome(Outcome::Success, now);
    }

    /// Reports [`Outcome::Failure`]: a 5xx, a reset or a timeout.
    pub fn failed(&mut self, now: Duration) {
        self.report_outcome(Outcome::Failure, now);
    }

    /// Reports [`Outcome::Busy`]: the node had no capacity, as with a 429.
    ///
    /// ```
    /// use std::time::Duration;
    /// use compact_ketama::{Kind, Node, Policy, Ring};
    ///
    /// let ring = Ring::new(Kind::V1, ["a", "b"].map(Node::new))?;
    /// let mut attempts = ring.attempts("/logo.png", Policy::default());
    /// let now = Duration::ZERO;
    /// let first = attempts.acquire(now)?.id();
    /// attempts.busy(now);
    /// assert_ne!(attempts.acquire(now)?.id(), first);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn busy(&mut self, now: Duration) {
        self.report_outcome(Outcome::Busy, now);
    }

    /// Whether [`acquire`](Self::acquire) would find another node. Check this before you discard an
    /// error response in order to retry.
    pub fn has_alternative(&self, now: Duration) -> bool {
        if self.find_usable_preferred_node(|_| true).is_some() {
            return true;
        }
        let current_id = self.node().map(Member::id);
        let is_other = |node: &Member<H::Payload>| Some(node.id()) != current_id;
        let mut selector = self.create_selector(now.into(), is_other, Precision::Sampled);
        // The next attempt would be a retry, which the selector recognises by
        // `tried_nodes.is_some()`.
        let empty_set = NodeSet::default();
        if current_id.is_some() {
            selector.tried_nodes.get_or_insert(&empty_set);
        }
        let owner = self.class().first(self.hash);
        owner.is_some_and(|owner| selector.check_availability(owner).is_ok())
    }

    /// Why the latest attempt is not a first try of the key's owner; `None` if it is one.
    #[inline]
    pub fn failover(&self) -> Option<Failover> {
        self.selection?.failover
    }

    /// The node of the latest attempt.
    #[inline]
    pub fn node(&self) -> Option<&Member<H::Payload>> {
        self.selection.as_ref().map(|selection| self.get_member(selection))
    }

    /// Another node that probably has this key cached, for [`node`](Self::node) to fill from.
    ///
    /// | If | The peer is |
    /// |---|---|
    /// | The owner is only full, or is drained | That owner. |
    /// | A migration is under way, at any dial | The key's owner in the other ring. |
    /// | The node joined or returned in the last day | The node that had the key before. |
    ///
    /// The peer is never ineligible or ejected, nor a node that this request has tried.
    ///
    /// ```
    /// use std::time::Duration;
    /// use compact_ketama::{Change, Kind, Node, Policy, Ring, Router};
    ///
    /// let router = Router::new(Ring::new(Kind::V1, [Node::new("old")])?);
    /// router.update([Change::add(Node::new("new")), Change::drain("old")])?;
    ///
    /// let mut attempts = router.route("/logo.png").attempts(Policy::default());
    /// assert_eq!(attempts.acquire(Duration::ZERO)?.name(), "new");
    /// assert_eq!(attempts.peer().unwrap().name(), "old");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn peer(&self) -> Option<&Member<H::Payload>> {
        let selection = self.selection?;
        let search = PeerSearch {
            class: self.class(),
            hash: self.hash,
            serving_node: self.get_member(&selection),
            tried_ids: self.retries.iter().flat_map(|retries| retries.tried_nodes.iter()),
            is_on_next_ring: self.holder.is_on_next_ring(),
            warm_up_ms: self.policy.warm_up_ms,
            now: selection.attempt.updated_at,
        };
        search.find_peer(self.holder.other_order())
    }

    /// Keeps the latest node and its load slot, and releases the ring.
    ///
    /// Use it once a request will not be retried, so that a websocket or a long download does not
    /// keep an old ring in memory. `None` if there is no node.
    pub fn into_lease(mut self) -> Option<Lease<H::Payload>>
    where
        H::Payload: Clone,
    {
        let Selection { node_id, attempt, is_in_other_ring, .. } = self.selection.take()?;
        let class = get_class(&self.holder, self.eligibility, is_in_other_ring);
        Some(Lease {
            node: class.ring.get_member(node_id).clone_detached(),
            attempt,
            hash: self.hash,
            membership: class.ring.membership.clone(),
            required_mask: class.get_peers().required,
            policy: self.policy,
        })
    }

    pub(crate) fn holder(&self) -> &H {
        &self.holder
    }

    #[inline(always)]
    fn class(&self) -> Class<'_, H::Payload> {
        Class { ring: self.holder.ring(), eligibility: self.eligibility }
    }

    #[inline(always)]
    fn get_member(&self, selection: &Selection) -> &Member<H::Payload> {
        get_class(&self.holder, self.eligibility, selection.is_in_other_ring)
            .ring
            .get_member(selection.node_id)
    }

    #[inline(always)]
    fn create_selector<F>(
        &self,
        now: Millis,
        is_allowed: F,
        precision: Precision,
    ) -> Selector<'_, H::Payload, F> {
        let tried_nodes = self.retries.as_ref().map(|retries| &retries.tried_nodes);
        Selector {
            class: self.class(),
            hash: self.hash,
            policy: &self.policy,
            now,
            tried_nodes,
            is_allowed,
            precision,
        }
    }

    #[inline(always)]
    fn acquire_among(
        &mut self,
        now: Millis,
        is_allowed: impl Fn(&Member<H::Payload>) -> bool + Copy,
        precision: Precision,
    ) -> Result<&Member<H::Payload>, Unavailable> {
        self.holder.ring().registry().start_request(now);
        if self.selection.is_some() {
            self.start_retry();
        }
        if self.preferred_node.is_some()
            && let Some(selection) = self.select_preferred_node(now, is_allowed)
        {
            self.selection = Some(selection);
            return Ok(self.get_member(&selection));
        }
        let Some(owner) = self.class().first(self.hash) else {
            return Err(Unavailable::for_empty_class(self.eligibility));
        };
        let starter = AttemptStarter { class: self.class(), policy: &self.policy, now };
        let selection =
            match self.create_selector(now, is_allowed, precision).select_owner(owner, &starter) {
                Some(selection) => selection,
                None => self.fail_over(owner, now, is_allowed, precision)?,
            };
        self.selection = Some(selection);
        Ok(self.holder.ring().get_member(selection.node_id))
    }

    #[inline(never)]
    fn fail_over(
        &mut self,
        owner: NodeId,
        now: Millis,
        is_allowed: impl Fn(&Member<H::Payload>) -> bool,
        precision: Precision,
    ) -> Result<Selection, Unavailable> {
        let resumable_retries = self
            .retries
            .as_mut()
            .filter(|retries| retries.attempt_count >= RESTARTING_ATTEMPT_COUNT);
        let mut progress =
            resumable_retries.map(|retries| take(&mut retries.progress)).unwrap_or_default();
        let selector = self.create_selector(now, is_allowed, precision);
        let starter = AttemptStarter { class: self.class(), policy: &self.policy, now };
        let mut selection = selector.select(owner, &mut progress, &starter)?;
        if selector.tried_nodes.is_some() {
            selection.failover = Some(Failover::Retry);
        } else if selection.node_id != owner {
            selection.failover = Some(selector.get_skip_reason(owner));
        }
        if let Some(retries) = &mut self.retries {
            retries.progress = progress;
        }
        Ok(selection)
    }

    fn find_usable_preferred_node(
        &self,
        is_allowed: impl Fn(&Member<H::Payload>) -> bool,
    ) -> Option<(Class<'_, H::Payload>, PreferredNode)> {
        let preferred_node = self.preferred_node?;
        // The preference applies only to the first attempt.
        if self.selection.is_some() || self.retries.is_some() {
            return None;
        }
        let class = get_class(&self.holder, self.eligibility, preferred_node.is_in_other_ring);
        let node = class.ring.get_member(preferred_node.id);
        let is_usable = !node.state.is_ejected() && is_under_cap(node) && is_allowed(node);
        is_usable.then_some((class, preferred_node))
    }

    #[inline(never)]
    fn select_preferred_node(
        &self,
        now: Millis,
        is_allowed: impl Fn(&Member<H::Payload>) -> bool,
    ) -> Option<Selection> {
        let (class, PreferredNode { id, is_in_other_ring }) =
            self.find_usable_preferred_node(is_allowed)?;
        let max_in_flight = class.ring.get_member(id).profile.max_in_flight;
        let starter = AttemptStarter { class, policy: &self.policy, now };
        let selection = starter.claim(id, Pool::Healthy, |load| load < max_in_flight)?;
        let is_owner = !is_in_other_ring && class.first(self.hash) == Some(id);
        let failover = (!is_owner).then_some(Failover::Preferred);
        Some(Selection { is_in_other_ring, failover, ..selection })
    }

    #[cold]
    fn start_retry(&mut self) {
        let Some(selection) = self.selection.take() else { return };
        release(self.get_member(&selection), &selection.attempt, &self.policy);
        let retries = self.retries.get_or_insert_default();
        retries.attempt_count += 1;
        // A node that was taken from the other ring is not eligible in this one.
        if !selection.is_in_other_ring {
            retries.tried_nodes.insert(selection.node_id);
        }
    }
}

/// The nodes that a request may use, in its key's ring or in the other ring of a migration.
#[inline(always)]
fn get_class<H: RingHolder>(
    holder: &H,
    eligibility: Eligibility,
    is_in_other_ring: bool,
) -> Class<'_, H::Payload> {
    if is_in_other_ring && let Some(order) = holder.other_order() {
        return order.class;
    }
    Class { ring: holder.ring(), eligibility }
}

impl<H: RingHolder> Drop for Attempts<H> {
    #[inline]
    fn drop(&mut self) {
        if let Some(selection) = &self.selection {
            release(self.get_member(selection), &selection.attempt, &self.policy);
        }
    }
}

impl<H: RingHolder> fmt::Debug for Attempts<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.node().map(|node| node.name());
        f.debug_struct("Attempts").field("node", &node).finish_non_exhaustive()
    }
}

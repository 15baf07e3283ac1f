//! The capabilities that a request asks for.

use std::{error::Error, fmt, sync::Arc};

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::tiers::MAX_TIER_CAPABILITIES;
use crate::digest::Digest;
use crate::node::{Node, normalize_label};

/// The most distinct capabilities that the nodes of one ring may have between them.
pub const MAX_CAPABILITIES: usize = 64;

/// The capabilities that a node must have to be eligible for a request, and the tiers that it
/// prefers.
///
/// Create one for each class of request when you load your configuration. It refers to no ring, so
/// it is valid for every ring, before and after any change, even if no node has the capability yet.
/// Letter case is ignored.
///
/// ```
/// use compact_ketama::{Kind, Needs, Node, Ring};
///
/// let eu = Needs::new(["EU"]);
/// let ring = Ring::new(Kind::V1, [Node::new("a"), Node::new("b").with_capabilities(["eu"])])?;
/// assert_eq!(ring.class(&eu).owner("/logo.png").unwrap().name(), "b");
/// assert_eq!(eu.to_string(), r#"["eu"]"#);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
#[doc(alias("subset", "metadata_match", "selector"))]
pub struct Needs {
    /// Sorted, without duplicates.
    capabilities: SmallVec<Capability, 8>,
    tiers: Option<Arc<[Box<[Capability]>]>>,
}

/// A capability name and its hash. Requests compare only `id`; `name` is for messages.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Capability {
    name: SmolStr,
    pub(super) id: u64,
}

impl Needs {
    /// Every node is eligible.
    pub const NONE: Self = Self { capabilities: SmallVec::new(), tiers: None };

    /// Only nodes with all of these capabilities are eligible.
    pub fn new(names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let to_capability =
            |name: Box<str>| Capability { id: hash_capability(&name), name: name.into() };
        Self::from_capabilities(names.into_iter().map(normalize_label).map(to_capability))
    }

    /// Combines the capabilities of `self` and `other`. The result has the tiers of `self`, or
    /// those of `other` if `self` has none. It allocates nothing for up to eight capabilities in
    /// total.
    ///
    /// ```
    /// use compact_ketama::Needs;
    ///
    /// assert_eq!(Needs::new(["eu"]).and(&Needs::new(["ssd"])), Needs::new(["ssd", "eu"]));
    /// ```
    #[must_use]
    pub fn and(&self, other: &Self) -> Self {
        let capabilities = self.capabilities.iter().chain(&other.capabilities).cloned();
        let tiers = self.tiers.as_ref().or(other.tiers.as_ref()).cloned();
        Self { tiers, ..Self::from_capabilities(capabilities) }
    }

    /// Prefers the eligible nodes that also have the first tier's capabilities, then those that
    /// have the second's, and so on. A node in no tier is not used, so end with
    /// [`NONE`](Self::NONE) to fall back on all the others. Only the capabilities of each tier
    /// count, and not its own tiers.
    ///
    /// Every lookup follows this order. [`Attempts`](crate::Attempts) also spill keys to the next
    /// tier, once a tier has lost over 29% of its healthy weight or is at its caps.
    ///
    /// ```
    /// use compact_ketama::{Kind, Needs, Node, Ring};
    ///
    /// let nodes = [("a", "ams"), ("b", "lhr"), ("c", "sfo")];
    /// let nodes = nodes.map(|(name, zone)| Node::new(name).with_capabilities([zone]));
    /// let ring = Ring::new(Kind::V1, nodes)?;
    /// let needs = Needs::NONE.with_tiers([Needs::new(["lhr"]), Needs::new(["ams"]), Needs::NONE]);
    /// assert!(ring.class(&needs).walk("/logo.png").map(|node| node.name()).eq(["b", "a", "c"]));
    /// # Ok::<(), compact_ketama::BuildError>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If the tiers name more than [`MAX_TIER_CAPABILITIES`] capabilities. For tiers from a file,
    /// use [`try_with_tiers`](Self::try_with_tiers).
    #[must_use]
    #[track_caller]
    #[doc(alias("priority", "backup", "locality", "zone aware"))]
    pub fn with_tiers(self, tiers: impl IntoIterator<Item = Self>) -> Self {
        match self.try_with_tiers(tiers) {
            Ok(needs) => needs,
            Err(error) => panic!("{error}"),
        }
    }

    /// As [`with_tiers`](Self::with_tiers), but returns an error instead of panicking.
    ///
    /// # Errors
    ///
    /// If the tiers name more than [`MAX_TIER_CAPABILITIES`] capabilities.
    pub fn try_with_tiers(self, tiers: impl IntoIterator<Item = Self>) -> Result<Self, NeedsError> {
        let tiers: Arc<[Box<[_]>]> =
            tiers.into_iter().map(|tier| tier.capabilities[..].into()).collect();
        // A tier without capabilities still takes one entry of a `TierList`.
        let count: usize = tiers.iter().map(|tier| tier.len().max(1)).sum();
        if count > MAX_TIER_CAPABILITIES {
            return Err(NeedsError(format!(
                "tiers must name at most {MAX_TIER_CAPABILITIES} capabilities in all, got {count}"
            )));
        }
        Ok(Self { tiers: (count > 0).then_some(tiers), ..self })
    }

    fn from_capabilities(capabilities: impl Iterator<Item = Capability>) -> Self {
        let mut capabilities: SmallVec<_, _> = capabilities.collect();
        capabilities.sort_unstable();
        capabilities.dedup();
        Self { capabilities, tiers: None }
    }

    #[inline]
    pub(super) fn capabilities(&self) -> &[Capability] {
        &self.capabilities
    }

    #[inline]
    pub(super) fn tiers(&self) -> Option<&[Box<[Capability]>]> {
        self.tiers.as_deref()
    }

    /// Checks that every named capability is on one of `nodes`. The error names the first that is
    /// not, and lists the capabilities that the nodes have.
    pub(crate) fn check_names<'a, T: 'a>(
        &self,
        nodes: impl Iterator<Item = &'a Node<T>>,
    ) -> Result<(), NeedsError> {
        let offered_names: std::collections::BTreeSet<_> =
            nodes.flat_map(Node::capabilities).collect();
        let mut needed_capabilities =
            self.capabilities.iter().chain(self.tiers().into_iter().flatten().flatten());
        match needed_capabilities
            .find(|capability| !offered_names.contains(capability.name.as_str()))
        {
            Some(capability) => Err(NeedsError(format!(
                "no node has the capability {capability:?}; the nodes have {:?}",
                Vec::from_iter(offered_names)
            ))),
            None => Ok(()),
        }
    }
}

/// A static reference to [`Needs::NONE`]. Writing `&Needs::NONE` in a function would build and drop
/// a temporary on every call.
pub(crate) const NO_NEEDS: &Needs = &Needs::NONE;

impl<N: AsRef<str>> FromIterator<N> for Needs {
    fn from_iter<I: IntoIterator<Item = N>>(names: I) -> Self {
        Self::new(names)
    }
}

impl Default for Needs {
    fn default() -> Self {
        Self::NONE
    }
}

impl fmt::Debug for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

/// The names are quoted and escaped.
impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.capabilities())?;
        if let Some(tiers) = self.tiers() {
            write!(f, " in the tiers {tiers:?}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Needs({self})")
    }
}

/// The error for a [`Needs`] that has too many tiers, or names a capability that no node has.
///
/// ```
/// use compact_ketama::{Kind, Needs, Node, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, [Node::new("a").with_capabilities(["gpu"])])?);
/// let error = router.snapshot().check_needs(&Needs::new(["gup"])).unwrap_err();
/// assert_eq!(error.to_string(), r#"no node has the capability "gup"; the nodes have ["gpu"]"#);
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NeedsError(String);

impl fmt::Display for NeedsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for NeedsError {}

pub(super) fn hash_capability(name: &str) -> u64 {
    Digest::default().add_text(name).0
}

/// Deserializes from a list of capability names.
#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Needs {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<String>::deserialize(deserializer).map(Self::new)
    }
}

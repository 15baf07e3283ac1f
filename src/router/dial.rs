//! The controls of a migration: the share of keys on the next ring, and the sites where it applies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{error::Error, fmt};

use crate::digest::Digest;
use crate::key::KeyHash;
use crate::node::{normalize_label, normalize_labels};

/// The number of steps from 0% to 100%. A step is 0.01%.
const STEP_COUNT: u16 = 10_000;

/// How many of a migration's keys are on the next ring, at each site.
///
/// ```
/// use compact_ketama::{Kind, Node, Percent, Ring, Router};
///
/// let router = Router::at_site(Ring::new(Kind::V1, [Node::new("a")])?, "ams");
/// router.begin(Kind::Rendezvous, [])?;
/// router.set_percent(Percent::new(5.0)?)?;
/// router.set_site_percent("ams", Some(Percent::FULL))?;
///
/// let snapshot = router.snapshot();
/// assert_eq!(snapshot.percent_here(), Percent::FULL);
/// assert_eq!(snapshot.migration().unwrap().dial.at(Some("lhr")), Percent::new(5.0)?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(alias("traffic split", "canary", "rollout"))]
pub struct Dial {
    /// The share at each participating site that has no percentage of its own.
    pub percent: Percent,
    /// The sites that take part.
    pub sites: Sites,
    /// The per-site overrides of `percent`, or `None` if there are none.
    site_percent: Option<Arc<BTreeMap<Box<str>, Percent>>>,
}

impl Dial {
    /// `percent` of the keys, at every site.
    pub fn new(percent: Percent) -> Self {
        Self { percent, ..Self::default() }
    }

    /// Sets the sites that take part.
    #[must_use]
    pub fn with_sites(self, sites: Sites) -> Self {
        Self { sites, ..self }
    }

    /// Gives a site a percentage of its own.
    ///
    /// ```
    /// use compact_ketama::{Dial, Percent, Sites};
    ///
    /// let dial = Dial::new(Percent::new(50.0)?).with_sites(Sites::only(["ams", "lhr"]));
    /// let dial = dial.with_site_percent("lhr", Percent::new(5.0)?)?;
    /// assert_eq!(dial.to_string(), "50% of keys at ams, lhr; 5% at lhr");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the site takes no part.
    pub fn with_site_percent(
        mut self,
        site: &str,
        percent: Percent,
    ) -> Result<Self, ExcludedSiteError> {
        if !self.sites.includes(Some(site)) {
            return Err(ExcludedSiteError { site: site.into(), sites: self.sites });
        }
        self.set_site_percent(site, Some(percent));
        Ok(self)
    }

    /// The share of keys on the next ring at `site`. Pass `None` for a router that has no site.
    pub fn at(&self, site: Option<&str>) -> Percent {
        let get_override = || self.site_percent.as_ref()?.get(&normalize_label(site?)).copied();
        if self.sites.includes(site) {
            get_override().unwrap_or(self.percent)
        } else {
            Percent::ZERO
        }
    }

    /// The sites that the dial names, in alphabetical order. Every other site gets the same share
    /// as a router with no site.
    pub fn named_sites(&self) -> impl Iterator<Item = &str> {
        let listed_sites = self.sites.names().into_iter().flatten();
        // If the dial lists its sites, an override for any other site has no effect.
        let overridden_sites =
            self.iter_site_percents().map(|(site, _)| site).filter(|_| self.sites.0.is_none());
        listed_sites.chain(overridden_sites)
    }

    pub(crate) fn set_site_percent(&mut self, site: &str, percent: Option<Percent>) {
        let mut overrides = self.site_percent.take().map(Arc::unwrap_or_clone).unwrap_or_default();
        match percent {
            Some(percent) => overrides.insert(normalize_label(site), percent),
            None => overrides.remove(&normalize_label(site)),
        };
        self.site_percent = (!overrides.is_empty()).then(|| Arc::new(overrides));
    }

    pub(crate) fn iter_site_percents(&self) -> impl Iterator<Item = (&str, Percent)> {
        self.site_percent
            .iter()
            .flat_map(|overrides| overrides.iter())
            .map(|(site, &percent)| (&**site, percent))
    }

    pub(super) fn add_to_digest(&self, digest: Digest) -> Digest {
        let digest = self.sites.add_to_digest(self.percent.add_to_digest(digest));
        self.iter_site_percents()
            .fold(digest, |digest, (site, percent)| percent.add_to_digest(digest.add_text(site)))
    }
}

impl fmt::Display for Dial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of keys {}", self.percent, self.sites)?;
        for (site, percent) in self.iter_site_percents() {
            write!(f, "; {percent} at {}", site.escape_debug())?;
        }
        Ok(())
    }
}

/// A site was given a percentage, but takes no part in the migration.
///
/// ```
/// use compact_ketama::{Dial, Percent, Sites};
///
/// let dial = Dial::default().with_sites(Sites::only(["ams"]));
/// let error = dial.with_site_percent("lhr", Percent::FULL).unwrap_err();
/// let expected = r#"site "lhr" takes no part in the migration, which applies at ams"#;
/// assert_eq!(error.to_string(), expected);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExcludedSiteError {
    site: String,
    sites: Sites,
}

impl fmt::Display for ExcludedSiteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "site {:?} takes no part in the migration, which applies {}",
            self.site, self.sites
        )
    }
}

impl Error for ExcludedSiteError {}

/// A share of the keys, from 0 to 100 in steps of 0.01.
///
/// ```
/// use compact_ketama::Percent;
///
/// assert_eq!(Percent::new(12.5)?.to_string(), "12.5%");
/// assert!(Percent::new(0.001).is_err());
/// # Ok::<(), compact_ketama::PercentError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(try_from = "f64", into = "f64"))]
pub struct Percent(u16);

impl Percent {
    /// No keys.
    pub const ZERO: Self = Self(0);
    /// All keys.
    pub const FULL: Self = Self(STEP_COUNT);

    /// Converts a number from 0 to 100.
    ///
    /// # Errors
    ///
    /// If `percent` is out of range, or between two steps.
    pub fn new(percent: f64) -> Result<Self, PercentError> {
        let step_count = (percent * 100.0).round();
        let is_whole_step = (percent * 100.0 - step_count).abs() < 1e-6;
        if is_whole_step && (0.0..=STEP_COUNT.into()).contains(&step_count) {
            Ok(Self(step_count as u16))
        } else {
            Err(PercentError(percent))
        }
    }

    /// The nearest step to `percent`, for a ramp that is computed. Anything under 0, or not a
    /// number, gives 0, and anything over 100 gives 100.
    ///
    /// ```
    /// assert_eq!(compact_ketama::Percent::nearest(100.0 / 3.0).to_string(), "33.33%");
    /// ```
    pub fn nearest(percent: f64) -> Self {
        Self(((percent * 100.0).round() as u16).min(STEP_COUNT))
    }

    /// The share as a fraction of 1.
    pub fn fraction(self) -> f64 {
        f64::from(self.0) / f64::from(STEP_COUNT)
    }

    /// Whether `key` is on the next ring at this percentage. Hash the key with the current ring's
    /// hasher.
    pub fn includes(self, key: KeyHash) -> bool {
        self.includes_hash(key.0)
    }

    /// Mixes `hash` before comparing it. A threshold on the hash itself would select one arc of the
    /// ring, and so only a few nodes' keys.
    #[inline]
    pub(super) fn includes_hash(self, hash: u32) -> bool {
        // Multiplying by 2³² / φ spreads every range of hashes evenly over the cohorts, one for
        // each step. The second multiplication and the shift scale the result to `0..STEP_COUNT`.
        let cohort = (u64::from(hash.wrapping_mul(0x9E37_79B9)) * u64::from(STEP_COUNT)) >> 32;
        cohort < self.0.into()
    }

    fn add_to_digest(self, digest: Digest) -> Digest {
        digest.add_number(self.0)
    }
}

impl TryFrom<f64> for Percent {
    type Error = PercentError;

    fn try_from(percent: f64) -> Result<Self, PercentError> {
        Self::new(percent)
    }
}

impl From<Percent> for f64 {
    fn from(percent: Percent) -> Self {
        f64::from(percent.0) / 100.0
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}%", f64::from(*self)))
    }
}

/// A number is not a [`Percent`].
///
/// ```
/// let error = compact_ketama::Percent::new(101.0).unwrap_err();
/// assert_eq!(error.to_string(), "percent 101 is not from 0 to 100 in steps of 0.01");
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PercentError(f64);

impl fmt::Display for PercentError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "percent {} is not from 0 to 100 in steps of 0.01", self.0)
    }
}

impl Error for PercentError {}

/// The sites (data centres) where a migration applies. Letter case is ignored.
///
/// ```
/// use compact_ketama::Sites;
///
/// let sites = Sites::only(["AMS", "lhr"]);
/// assert!(sites.includes(Some("ams")));
/// assert!(!sites.includes(Some("sfo")));
/// assert!(!sites.includes(None));
/// assert!(Sites::EVERYWHERE.includes(None));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sites(Option<Arc<[Box<str>]>>);

impl Sites {
    /// Every site, and routers that have none.
    pub const EVERYWHERE: Self = Self(None);

    /// These sites and no others. An empty list is nowhere.
    pub fn only(names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self(Some(normalize_labels(names).into()))
    }

    /// Whether a router at `site` takes part.
    pub fn includes(&self, site: Option<&str>) -> bool {
        self.0
            .as_ref()
            .is_none_or(|names| site.is_some_and(|site| names.contains(&normalize_label(site))))
    }

    /// Returns the site names, or `None` for [`EVERYWHERE`](Self::EVERYWHERE).
    pub(crate) fn names(&self) -> Option<impl ExactSizeIterator<Item = &str>> {
        Some(self.0.as_ref()?.iter().map(|name| &**name))
    }

    fn add_to_digest(&self, digest: Digest) -> Digest {
        match self.names() {
            Some(names) => digest.add_texts(names),
            None => digest.add_number(u64::MAX),
        }
    }
}

impl fmt::Display for Sites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_deref() {
            None => write!(f, "everywhere"),
            Some([]) => write!(f, "nowhere"),
            Some(names) => write!(f, "at {}", names.join(", ").escape_debug()),
        }
    }
}

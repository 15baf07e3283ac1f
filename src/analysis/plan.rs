//! Predicts a ring's imbalance and memory without building it.

use super::holders::HASH_COUNT;
use crate::placement::DRAW_VALUE_COUNT;
use crate::placement::kind::{DEFAULT_POINT_LIMIT, Kind};
use crate::placement::points::{layout::Packing, store::Shape};

/// Predictions for a fleet's weights, for choosing a point multiple.
///
/// A node with k of the ring's K points has a load whose variance is (K − k) / (k (K + 1)). Tied
/// points, which the same nodes always win, add about (K / 2³²)² / 12. So beyond some multiple,
/// more points increase the imbalance.
///
/// ```
/// use compact_ketama::analysis::Plan;
///
/// let plan = Plan::new([625; 2048]).unwrap();
/// assert_eq!(plan.smallest_multiple(0.0101), Some(16));
/// assert!(plan.forecast(160).unwrap().cv > plan.forecast(16).unwrap().cv);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    node_count: f64,
    total_weight: u64,
    min_weight: f64,
    mean_reciprocal_weight: f64,
    /// The probability that two random points belong to the same node.
    same_node_probability: f64,
    point_limit: u32,
    is_smooth: bool,
}

/// The predictions of a [`Plan`] for one point multiple.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Forecast {
    /// The point multiple.
    pub point_multiple: u32,
    /// The number of points in the ring.
    pub points: u32,
    /// The expected [`Balance::cv`](super::Balance::cv).
    pub cv: f64,
    /// The standard deviation of the lightest node's load, which varies most.
    pub lightest_cv: f64,
    /// The size of the points and their index in v2 or a smooth ring, without the node table.
    pub memory_bytes: u64,
}

impl Plan {
    /// `None` if there are no weights, or one is 0.
    pub fn new(weights: impl IntoIterator<Item = u32>) -> Option<Self> {
        let weights: Vec<_> = weights.into_iter().collect();
        let min_weight = weights.iter().copied().min().filter(|&weight| weight > 0)?;
        let node_count = weights.len() as f64;
        let reciprocal_sum: f64 = weights.iter().map(|&weight| 1.0 / f64::from(weight)).sum();
        let total_weight: u64 = weights.iter().copied().map(u64::from).sum();
        Some(Self {
            node_count,
            total_weight,
            same_node_probability: weights
                .iter()
                .map(|&weight| (f64::from(weight) / total_weight as f64).powi(2))
                .sum(),
            min_weight: min_weight.into(),
            mean_reciprocal_weight: reciprocal_sum / node_count,
            point_limit: DEFAULT_POINT_LIMIT,
            is_smooth: false,
        })
    }

    /// Plans for a limit other than [`DEFAULT_POINT_LIMIT`].
    #[must_use]
    pub fn with_point_limit(self, point_limit: u32) -> Self {
        Self { point_limit, ..self }
    }

    /// Plans for [`Kind::Smooth`], where a load's variance is 31 times less. Needs the `v3`
    /// feature.
    ///
    /// ```
    /// let plan = compact_ketama::analysis::Plan::new([625; 2048]).unwrap().smooth();
    /// assert_eq!(plan.smallest_multiple(0.01), Some(1));
    /// ```
    #[cfg(feature = "v3")]
    #[must_use]
    pub fn smooth(self) -> Self {
        Self { is_smooth: true, ..self }
    }

    /// Returns `None` if `point_multiple` is 0, or the ring would exceed the point limit.
    pub fn forecast(&self, point_multiple: u32) -> Option<Forecast> {
        if !(1..=self.get_max_multiple()).contains(&point_multiple) {
            return None;
        }
        // `point_multiple` is within the point limit, so the product fits a `u32`.
        let point_count = self.total_weight as u32 * point_multiple;
        Some(Forecast {
            point_multiple,
            points: point_count,
            cv: self.compute_load_deviation(point_multiple, self.mean_reciprocal_weight),
            lightest_cv: self.compute_lightest_cv(point_multiple),
            memory_bytes: self.compute_memory_bytes(self.get_packing(), point_count.into()),
        })
    }

    /// The size of the points and their index under a kind; `None` unless it has a multiple.
    pub fn memory_bytes(&self, kind: Kind) -> Option<u64> {
        let point_count = self.total_weight.checked_mul(kind.point_multiple()?.into())?;
        Some(self.compute_memory_bytes(kind.packing()?, u32::try_from(point_count).ok()?.into()))
    }

    /// The fraction of the keys that would change owner when a ring of kind `from` is replaced by
    /// one with `point_multiple`.
    ///
    /// A node's points at a smaller multiple are the first of those at a larger one. So from 160 to
    /// 16, a tenth of the keys keep their point, and a few more find the same node by chance.
    pub fn moved(&self, from: Kind, point_multiple: u32) -> f64 {
        let kept_fraction = from
            .point_multiple()
            .filter(|_| from.is_smooth() == self.is_smooth)
            .map_or(0.0, |old_multiple| {
                f64::from(old_multiple.min(point_multiple))
                    / f64::from(old_multiple.max(point_multiple).max(1))
            });
        (1.0 - kept_fraction) * (1.0 - self.same_node_probability).max(0.0)
    }

    /// The smallest multiple whose [`lightest_cv`](Forecast::lightest_cv) is at most `target` (0.01
    /// is 1%). Returns `None` if no multiple within the point limit meets it.
    pub fn smallest_multiple(&self, target: f64) -> Option<u32> {
        let meets_target = |multiple| self.compute_lightest_cv(multiple) <= target;
        self.most_even_multiple()
            .filter(|&best_multiple| meets_target(best_multiple))
            .map(|best_multiple| find_first_match(best_multiple, meets_target))
    }

    /// The multiple with the lowest [`lightest_cv`](Forecast::lightest_cv). Returns `None` if even
    /// a multiple of 1 exceeds the point limit.
    pub fn most_even_multiple(&self) -> Option<u32> {
        let next_is_no_better =
            |multiple| self.compute_lightest_cv(multiple + 1) >= self.compute_lightest_cv(multiple);
        if self.get_max_multiple() == 0 {
            return None;
        }
        Some(find_first_match(self.get_max_multiple(), next_is_no_better))
    }

    fn get_packing(&self) -> Packing {
        #[cfg(feature = "v3")]
        if self.is_smooth {
            return Packing::Smooth;
        }
        Packing::V2
    }

    fn compute_memory_bytes(&self, packing: Packing, point_count: u64) -> u64 {
        let point_count = point_count as usize;
        Shape::new(packing, point_count, self.node_count as usize).bytes(point_count)
    }

    fn get_max_multiple(&self) -> u32 {
        (u64::from(self.point_limit) / self.total_weight) as u32
    }

    fn compute_lightest_cv(&self, multiple: u32) -> f64 {
        self.compute_load_deviation(multiple, 1.0 / self.min_weight)
    }

    /// Returns the standard deviation of the load of a node whose weight is 1 /
    /// `reciprocal_weight`, by the formulas in the documentation of [`Plan`].
    fn compute_load_deviation(&self, multiple: u32, reciprocal_weight: f64) -> f64 {
        let point_count = self.total_weight as f64 * f64::from(multiple);
        // (K − k) / (k (K + 1)), where K is `point_count` and K / k is the total weight divided by
        // the weight of the node.
        let gap_variance =
            (self.total_weight as f64 * reciprocal_weight - 1.0).max(0.0) / (point_count + 1.0);
        let tie_variance =
            (point_count / HASH_COUNT).powi(2) * (1.0 - self.node_count.powi(-2)) / 12.0;
        let smoothing_factor = if self.is_smooth { 2 * DRAW_VALUE_COUNT - 1 } else { 1 };
        (gap_variance / f64::from(smoothing_factor) + tie_variance).sqrt()
    }
}

/// Binary-searches `1..high` for the smallest value that satisfies `predicate`, and returns `high`
/// if there is none. `predicate` must be monotonic: once true, it is true for all larger values.
fn find_first_match(mut high: u32, predicate: impl Fn(u32) -> bool) -> u32 {
    let mut low = 1;
    while low < high {
        let middle = low.midpoint(high);
        if predicate(middle) { high = middle } else { low = middle + 1 }
    }
    low
}

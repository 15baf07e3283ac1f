//! The two sides of a migration.

/// Which of a migration's two rings.
///
/// ```
/// assert_eq!(compact_ketama::Side::Next.as_str(), "next");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
pub enum Side {
    /// The ring that keys are leaving, or the only ring.
    Current,
    /// The ring that keys are moving to.
    Next,
}

impl Side {
    /// `"current"` or `"next"`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Next => "next",
        }
    }
}

/// One value for each [`Side`].
#[derive(Default, PartialEq)]
pub(crate) struct PerSide<V> {
    pub(crate) current: V,
    pub(crate) next: V,
}

impl<V> PerSide<V> {
    pub(super) fn from_fn(mut create: impl FnMut(Side) -> V) -> Self {
        Self { current: create(Side::Current), next: create(Side::Next) }
    }

    pub(super) fn get_mut(&mut self, side: Side) -> &mut V {
        match side {
            Side::Current => &mut self.current,
            Side::Next => &mut self.next,
        }
    }
}

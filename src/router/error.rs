//! Why a step of a migration was refused.

use std::{error::Error, fmt};

use super::dial::{ExcludedSiteError, Percent};
use crate::error::BuildError;

/// Why a step of a migration was refused. The router is unchanged.
///
/// ```
/// use compact_ketama::{Kind, MigrationError, Node, Ring, Router};
///
/// let router = Router::new(Ring::new(Kind::V1, [Node::new("a")])?);
/// assert_eq!(router.commit(), Err(MigrationError::NotMigrating));
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MigrationError {
    /// A migration is already under way.
    AlreadyMigrating,
    /// No migration is under way.
    NotMigrating,
    /// A commit would move the remaining keys all at once.
    Incomplete {
        /// The share of this router's keys that is on the next ring.
        percent_here: Percent,
    },
    /// A site that takes no part was given a percentage.
    ExcludedSite(ExcludedSiteError),
    /// The next ring could not be built.
    Build(BuildError),
}

impl From<BuildError> for MigrationError {
    fn from(error: BuildError) -> Self {
        Self::Build(error)
    }
}

impl fmt::Display for MigrationError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AlreadyMigrating => {
                write!(f, "a migration is under way; commit it or roll it back")
            }
            Self::NotMigrating => write!(f, "no migration is under way"),
            Self::Incomplete { percent_here } => write!(
                f,
                "cannot commit with {percent_here} of this site's keys on the next ring; \
                 a commit requires 100%"
            ),
            Self::ExcludedSite(error) => error.fmt(f),
            Self::Build(error) => error.fmt(f),
        }
    }
}

impl Error for MigrationError {}

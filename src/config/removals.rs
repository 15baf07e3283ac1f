//! Detects a damaged fleet file by the weight of the nodes that it would remove.

use std::collections::HashSet;

use super::error::FleetError;
use super::fleet::{Fleet, NodeSpec};
use crate::router::removal_guard::check_removals;
use crate::router::snapshot::Snapshot;

impl Fleet {
    /// Checks that this fleet does not unexpectedly remove a large part of `serving`. Call it
    /// before [`apply`](Self::apply): a truncated TOML file can still be a valid fleet.
    ///
    /// ```
    /// use compact_ketama::config::{Fleet, Format};
    ///
    /// let file = "[[nodes]]\nname = 'a'\n[[nodes]]\nname = 'b'\n[[nodes]]\nname = 'c'\n";
    /// let router = Fleet::parse(file, Format::Toml)?.router::<String>(None)?;
    /// let truncated_fleet = Fleet::parse(&file[..21], Format::Toml)?;
    /// assert!(truncated_fleet.check_removals(&router.snapshot()).is_err());
    /// # Ok::<(), compact_ketama::config::FleetError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the fleet removes several nodes, with over a tenth of the weight between them, that are
    /// not drained, ejected, or staged in a migration.
    pub fn check_removals<T>(&self, serving: &Snapshot<T>) -> Result<(), FleetError> {
        let listed_nodes = self.nodes.iter().filter_map(NodeSpec::node);
        let listed_names: HashSet<_> = listed_nodes.map(|node| node.name().to_owned()).collect();
        check_removals(serving, |name| !listed_names.contains(name))
            .map_err(|error| FleetError::new(format!("{error}; the file may be damaged")))
    }
}

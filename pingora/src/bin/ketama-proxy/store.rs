//! Persistent state: the purge log, each address's position in it, and the last good fleet. The old
//! and the new process share it during an upgrade.

use anyhow::Result;
use compact_ketama::config::Fleet;
use rusqlite::{OptionalExtension, Params, Row, Transaction, TransactionBehavior};
use serde::Deserialize;

use crate::{database::Database, rules::Url};

/// A purge's ID: its sequence number in the log.
pub type Position = i64;

/// Deletes up to 1,000 of the oldest purges, if they are over 7 days old or the database exceeds
/// 256 MiB. The latest purge is kept, because the next ID is derived from it.
const TRIM: &str = "
    DELETE FROM purges
    WHERE id IN (SELECT id FROM purges ORDER BY id LIMIT 1000) AND id < (SELECT max(id) FROM purges)
    AND (at < unixepoch('now', '-7 days') OR 256 << 20 < (
        SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size))";

/// Takes the lower of the positions of the node name (`?1`) and the address (`?2`), because the
/// cache's disk may have followed either. A new address starts ten minutes back in the log, because
/// a fleet file reaches some proxies before others.
const GET_INTERVAL: &str = "
    WITH own AS (SELECT start, position FROM addresses WHERE address = ?2),
    lowest AS (SELECT min(position) AS position FROM (
        SELECT position FROM nodes WHERE name = ?1
        UNION ALL SELECT coalesce(
            (SELECT position FROM own),
            (SELECT id - 1 FROM purges WHERE at >= unixepoch('now', '-10 minutes')
                ORDER BY at LIMIT 1),
            (SELECT max(id) FROM purges), 0)))
    SELECT coalesce((SELECT start FROM own), position), position FROM lowest";

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
pub struct Purge {
    pub host: String,
    pub target: Vec<u8>,
}

impl From<&Url<'_>> for Purge {
    fn from(url: &Url<'_>) -> Self {
        Self { host: url.host.clone(), target: url.target.into() }
    }
}

/// The purges that an address has confirmed: those after `start`, up to and including `position`.
#[derive(Clone, Copy, PartialEq)]
pub struct Interval {
    pub start: Position,
    pub position: Position,
}

#[derive(PartialEq)]
pub struct AddressRecord {
    pub address: String,
    pub name: String,
    pub interval: Interval,
    /// The Unix time at which the address left the fleet.
    pub left_at: Option<i64>,
}

pub struct StoredFleet {
    /// The fleet as JSON.
    pub document: String,
    /// Whether the fleet was in use during the last hour.
    pub is_recent: bool,
}

/// Every method blocks the calling thread.
pub struct Store(pub Database);

impl Store {
    /// Returns the ID of the last purge. The IDs are consecutive, and greater than `head` even if
    /// the file has been lost since `head` was read.
    pub fn append(&self, purges: &[Purge], head: Position) -> Result<Position> {
        let sql = "INSERT INTO purges SELECT max(coalesce(max(id), 0), ?) + 1, \
                   unixepoch(), ?, ? FROM purges";
        self.write(|transaction| {
            for purge in purges {
                transaction.prepare_cached(sql)?.execute((head, &purge.host, &purge.target))?;
            }
            Ok(transaction.last_insert_rowid())
        })
    }

    pub fn list_purges_after(
        &self,
        position: Position,
        limit: u32,
    ) -> Result<Vec<(Position, Purge)>> {
        let sql = "SELECT id, host, target FROM purges WHERE id > ? ORDER BY id LIMIT ?";
        self.read(sql, (position, limit), |row| {
            Ok((row.get(0)?, Purge { host: row.get(1)?, target: row.get(2)? }))
        })
    }

    pub fn trim(&self) -> Result<()> {
        self.write(|transaction| transaction.prepare_cached(TRIM)?.execute(()).map(drop))
    }

    pub fn get_interval(&self, name: &str, address: &str) -> Result<Interval> {
        let to_interval = |row: &Row| Ok(Interval { start: row.get(0)?, position: row.get(1)? });
        self.0.run(|connection| {
            connection.prepare_cached(GET_INTERVAL)?.query_one([name, address], to_interval)
        })
    }

    /// The addresses that are in the fleet, or left it after the Unix time `left_after`.
    pub fn list_addresses(&self, left_after: i64) -> Result<Vec<AddressRecord>> {
        let sql = "SELECT address, name, start, position, left_at FROM addresses \
                   WHERE left_at IS NULL OR left_at > ?";
        self.read(sql, [left_after], |row| {
            let interval = Interval { start: row.get(2)?, position: row.get(3)? };
            Ok(AddressRecord {
                address: row.get(0)?,
                name: row.get(1)?,
                interval,
                left_at: row.get(4)?,
            })
        })
    }

    /// An address that is in the fleet also sets its name's position.
    pub fn save_addresses<'a>(
        &self,
        records: impl Iterator<Item = &'a AddressRecord> + Clone,
    ) -> Result<()> {
        let address_sql = "REPLACE INTO addresses VALUES (?, ?, ?, ?, ?)";
        let name_sql =
            "INSERT INTO nodes VALUES (?1, ?2, 0) ON CONFLICT DO UPDATE SET position = ?2";
        self.write(|transaction| {
            for AddressRecord { address, name, interval, left_at } in records.clone() {
                let row = (address, name, interval.start, interval.position, left_at);
                transaction.prepare_cached(address_sql)?.execute(row)?;
                if left_at.is_none() {
                    transaction.prepare_cached(name_sql)?.execute((name, interval.position))?;
                }
            }
            Ok(())
        })
    }

    /// Returns the last good fleet that was read from `source`.
    pub fn get_fleet(&self, source: &str) -> Result<Option<StoredFleet>> {
        let sql =
            "SELECT document, used > unixepoch('now', '-1 hour') FROM fleets WHERE source = ?";
        let to_fleet =
            |row: &Row| Ok(StoredFleet { document: row.get(0)?, is_recent: row.get(1)? });
        self.0.run(|connection| connection.query_one(sql, [source], to_fleet).optional())
    }

    pub fn save_fleet(&self, source: &str, fleet: &Fleet, joined_names: &[String]) -> Result<()> {
        let join_sql = "INSERT INTO nodes VALUES (?, NULL, unixepoch()) \
                        ON CONFLICT DO UPDATE SET joined = unixepoch()";
        let document = serde_json::to_string(fleet)?;
        self.write(|transaction| {
            for name in joined_names {
                transaction.prepare_cached(join_sql)?.execute([name])?;
            }
            transaction
                .execute("REPLACE INTO fleets VALUES (?, ?, unixepoch())", (source, &document))
                .map(drop)
        })
    }

    /// Returns the sorted names of the nodes that joined in the last day, and so still fill from
    /// their peers.
    pub fn list_recently_joined(&self) -> Result<Vec<String>> {
        let sql = "SELECT name FROM nodes WHERE joined > unixepoch('now', '-1 day') ORDER BY name";
        self.read(sql, (), |row| row.get(0))
    }

    fn read<T>(
        &self,
        sql: &str,
        params: impl Params + Copy,
        parse_row: impl Fn(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.0.run(|connection| {
            connection.prepare_cached(sql)?.query_map(params, &parse_row)?.collect()
        })
    }

    /// Runs `action` in a transaction, which is durable when this returns `Ok`.
    fn write<T>(&self, action: impl Fn(&Transaction) -> rusqlite::Result<T>) -> Result<T> {
        self.0.run(|connection| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let value = action(&transaction)?;
            transaction.commit().map(|()| value)
        })
    }
}

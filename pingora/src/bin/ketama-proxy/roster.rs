//! The addresses that get purges, and their positions in the log.
//!
//! Other proxies cannot see this proxy's log, and use a node as soon as it is in the fleet. So an
//! address that leaves the fleet keeps receiving purges, in case it returns.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, atomic::Ordering::SeqCst};
use std::time::UNIX_EPOCH;

use anyhow::Result;
use arc_swap::ArcSwap;
use compact_ketama::Snapshot;

use crate::destination::Destination;
use crate::endpoint::{self, SharedEndpoint};
use crate::store::{AddressRecord, Store};

/// How long an address receives purges after it leaves the fleet, unless a delivery fails.
const RETENTION_SECONDS: i64 = 24 * 60 * 60;

#[derive(Clone)]
pub struct Recipient {
    /// The node that has the address, or last had it.
    pub name: String,
    pub destination: Arc<Destination>,
    /// The Unix time at which the address left the fleet.
    pub left_at: Option<i64>,
}

struct Entry {
    recipient: Recipient,
    /// The record that the store has for this address, if it is known.
    saved_record: Option<AddressRecord>,
}

#[derive(Default)]
pub struct Roster {
    /// Keyed by address. `None` until the entries have been read from the store.
    entries: Mutex<Option<HashMap<String, Entry>>>,
    /// A lock-free copy of the recipients, because `entries` is locked during disk I/O.
    recipients: ArcSwap<Vec<Recipient>>,
}

impl Roster {
    pub fn get_recipients(&self) -> Arc<Vec<Recipient>> {
        self.recipients.load_full()
    }

    /// Updates the roster from the fleet, then saves it to `store`. Blocks the calling thread.
    pub fn synchronize(
        &self,
        store: &Store,
        get_snapshot: impl Fn() -> Arc<Snapshot<SharedEndpoint>>,
    ) -> Result<()> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let now = UNIX_EPOCH.elapsed()?.as_secs() as i64;
        let entries = match &mut *entries {
            Some(entries) => entries,
            none => none.insert(load_entries(store, now)?),
        };
        update_entries(entries, store, &get_snapshot(), now)?;
        extend_to_oldest_pending(entries, store)?;
        let recipients = entries.values().map(|entry| entry.recipient.clone());
        let is_retained = |recipient: &Recipient| !has_expired(recipient, now);
        self.recipients.store(Arc::new(recipients.filter(is_retained).collect()));
        save_entries(entries, store)?;
        entries.retain(|_, entry| is_retained(&entry.recipient));
        Ok(())
    }
}

fn has_expired(recipient: &Recipient, now: i64) -> bool {
    recipient.left_at.is_some_and(|left_at| left_at <= now - RETENTION_SECONDS)
}

fn load_entries(store: &Store, now: i64) -> Result<HashMap<String, Entry>> {
    let to_entry = |record: AddressRecord| {
        let destination = Destination::get_or_create(record.address.clone());
        destination.load_interval(record.interval);
        let recipient =
            Recipient { name: record.name.clone(), destination, left_at: record.left_at };
        (record.address.clone(), Entry { recipient, saved_record: Some(record) })
    };
    Ok(store.list_addresses(now - RETENTION_SECONDS)?.into_iter().map(to_entry).collect())
}

fn update_entries(
    entries: &mut HashMap<String, Entry>,
    store: &Store,
    snapshot: &Snapshot<SharedEndpoint>,
    now: i64,
) -> Result<()> {
    let fleet_addresses: HashMap<_, _> = endpoint::iter_nodes(snapshot)
        .filter_map(|node| Some((node.name(), node.payload().get_destination()?)))
        .map(|(name, destination)| (destination.address.clone(), (name, destination)))
        .collect();
    for (address, Entry { recipient, .. }) in &mut *entries {
        if !fleet_addresses.contains_key(address) {
            // A `left_at` of 0 makes a failing address expire immediately.
            let is_failing = recipient.destination.is_failing.load(SeqCst);
            recipient.left_at = Some(if is_failing { 0 } else { recipient.left_at.unwrap_or(now) });
        }
    }
    for (address, (name, destination)) in fleet_addresses {
        let is_unchanged =
            |entry: &Entry| entry.recipient.name == name && entry.recipient.left_at.is_none();
        if !entries.get(&address).is_some_and(is_unchanged) {
            destination.load_interval(store.get_interval(name, &address)?);
            let recipient = Recipient { name: name.into(), destination, left_at: None };
            entries.insert(address, Entry { recipient, saved_record: None });
        }
    }
    Ok(())
}

/// A node may fill from any other node. So it needs every purge that is pending for another node,
/// even one from before it joined.
fn extend_to_oldest_pending(entries: &HashMap<String, Entry>, store: &Store) -> Result<()> {
    let fleet_entries = entries.values().filter(|entry| entry.recipient.left_at.is_none());
    let destinations = fleet_entries.map(|entry| &entry.recipient.destination);
    if let Some(min_position) = destinations.clone().map(|destination| destination.position()).min()
        && let Some((first_id, _)) = store.list_purges_after(min_position, 1)?.first()
    {
        destinations.for_each(|destination| destination.extend_back_to(first_id - 1));
    }
    Ok(())
}

fn save_entries(entries: &mut HashMap<String, Entry>, store: &Store) -> Result<()> {
    let mut changed_records = Vec::new();
    for Entry { recipient, saved_record } in entries.values_mut() {
        let record = AddressRecord {
            address: recipient.destination.address.clone(),
            name: recipient.name.clone(),
            interval: recipient.destination.get_interval(),
            left_at: recipient.left_at,
        };
        if saved_record.as_ref() != Some(&record) {
            changed_records.push((saved_record, record));
        }
    }
    store.save_addresses(changed_records.iter().map(|(_, record)| record))?;
    for (saved_record, record) in changed_records {
        *saved_record = Some(record);
    }
    Ok(())
}

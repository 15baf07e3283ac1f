//! Retries pending purges, and maintains the purge log.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, atomic::Ordering::SeqCst};
use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result};
use serde::Deserialize;
use tokio::task::JoinHandle;

use crate::store::{Position, Purge};
use crate::{purge_log::PurgeLog, roster::Recipient, shared::Shared};

const ROUND_INTERVAL: Duration = Duration::from_millis(200);
/// Added to the grace period, to allow the old process time to receive SIGQUIT and exit.
const UPGRADE_MARGIN: Duration = Duration::from_secs(60);

/// Blocks on the store, so it needs a thread that serves no requests.
pub async fn run(shared: Arc<Shared>, is_upgrade: bool) {
    let mut tasks = HashMap::new();
    let mut last_error = None;
    let mut previous_head = shared.purger.log.head();
    loop {
        let may_old_process_run = is_upgrade
            && shared.started_at.elapsed() < shared.settings.timeouts.grace + UPGRADE_MARGIN;
        let import_result = if may_old_process_run { import_old_purges(&shared) } else { Ok(()) };
        let error =
            maintain_log(&shared).and(import_result).err().map(|error| format!("{error:#}"));
        if error != last_error
            && let Some(error) = &error
        {
            log::error!("cannot maintain the log of purges: {error}");
        }
        last_error = error;

        // Purges after `previous_head` are still being sent by the requests that made them.
        start_deliveries(&shared, &mut tasks, previous_head);
        previous_head = shared.purger.log.head();
        tokio::time::sleep(ROUND_INTERVAL).await;
    }
}

/// Spawns one task per destination, so that a hung destination does not delay the others.
fn start_deliveries(
    shared: &Arc<Shared>,
    tasks: &mut HashMap<String, JoinHandle<()>>,
    last_id: Position,
) {
    tasks.retain(|_, task| !task.is_finished());
    for recipient in shared.purger.roster.get_recipients().iter() {
        if recipient.destination.position() < last_id {
            let start_task = || tokio::spawn(catch_up(shared.clone(), recipient.clone(), last_id));
            tasks.entry(recipient.destination.address.clone()).or_insert_with(start_task);
        } else {
            recipient.destination.is_failing.store(false, SeqCst);
        }
    }
}

async fn catch_up(
    shared: Arc<Shared>,
    Recipient { name, destination, left_at }: Recipient,
    last_id: Position,
) {
    let result = shared.purger.catch_up(&name, &destination, last_id).await;
    // A store error is not a failure of the destination, and `run` logs it.
    if result.as_ref().is_err_and(|error| error.is::<rusqlite::Error>()) {
        return;
    }
    let was_failing = destination.is_failing.swap(result.is_err(), SeqCst);
    let Err(error) = result else { return };
    if left_at.is_some() {
        return;
    }
    if !was_failing {
        log::warn!("node {name:?} is behind with purges: {error:#}");
    }
    for (_, ring) in shared.router.snapshot().rings() {
        if let Some(node) = ring.node(&name) {
            node.payload().skip_destination(&destination);
        }
    }
}

fn maintain_log(shared: &Shared) -> Result<()> {
    shared.purger.log.refresh()?;
    shared.synchronize_roster()?;
    shared.purger.log.store.trim()
}

/// Moves into the log the purges that version 0.2 leaves in a file when it stops.
pub fn import_old_purges(shared: &Shared) -> Result<()> {
    let run_directory = shared.settings.get_run_directory();
    let claimed_path = run_directory.join("purges.taken");
    if !claimed_path.exists()
        && fs::rename(run_directory.join("purges.json"), &claimed_path).is_err()
    {
        return Ok(());
    }
    let purges = match read_old_purges(&claimed_path) {
        Ok(purges) => purges,
        Err(error) => {
            let path = run_directory.join("purges.unreadable");
            fs::rename(claimed_path, &path)?;
            return Err(error)
                .with_context(|| format!("the purges in {} are unreadable", path.display()));
        }
    };
    let log: &PurgeLog = &shared.purger.log;
    log.store.append(&Vec::from_iter(purges), log.head())?;
    Ok(fs::remove_file(claimed_path)?)
}

fn read_old_purges(path: &Path) -> Result<HashSet<Purge>> {
    #[derive(Deserialize)]
    struct OldNode {
        purges: Vec<Purge>,
    }
    let nodes: HashMap<String, OldNode> = serde_json::from_slice(&fs::read(path)?)?;
    Ok(nodes.into_values().flat_map(|node| node.purges).collect())
}

//! Follows a fleet file.
//!
//! Polling the path is the only method that detects every kind of change: an edit, a rename, or the
//! replacement of any symbolic link in the path.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use compact_ketama::config::MAX_FILE_BYTES;

use crate::{follower::Follower, shared::Shared};

const POLL_INTERVAL: Duration = Duration::from_millis(150);

/// Reads at most one byte over `MAX_FILE_BYTES`, which is enough for the parser to reject the file.
fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut content))
        .with_context(|| path.display().to_string())?;
    Ok(content)
}

/// Reads the file, and returns the task that polls it. An invalid file is fatal only if the store
/// has no last good fleet.
pub fn follow(path: PathBuf, shared: Arc<Shared>) -> Result<impl Future<Output = ()>> {
    let mut follower = Follower::new(shared, &std::path::absolute(&path)?)?;
    if follower.has_fleet() {
        follower.handle_read(read_file(&path));
    } else {
        follower.apply_document(read_file(&path)?).with_context(|| path.display().to_string())?;
    }
    Ok(async move {
        let mut previous_content = Vec::new();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            match read_file(&path) {
                // The file may be partly written, so wait until two consecutive reads match.
                Ok(content) if content != previous_content => previous_content = content,
                read_result => follower.handle_read(read_result),
            }
        }
    })
}

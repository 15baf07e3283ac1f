//! Directories that only the current user can access.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::{fs::DirBuilder, path::Path};

use anyhow::{Result, ensure};

pub fn is_owned_by_user(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.uid() == rustix::process::geteuid().as_raw())
}

pub fn create_private(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    ensure!(is_owned_by_user(path), "{} belongs to another user", path.display());
    Ok(())
}

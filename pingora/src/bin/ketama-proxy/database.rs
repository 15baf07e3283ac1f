//! Opens `state.sqlite`, migrates it, and replaces it if it is damaged.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{fs, io, time::UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use prometheus::IntCounter;
use rusqlite::{Connection, ErrorCode, TransactionBehavior};

pub const FILE_NAME: &str = "state.sqlite";

/// The statements at index `n` migrate a file from version `n` to `n + 1`. Version 0 is a new file,
/// or one from ketama-proxy 0.3. A 0.3 process shares the file during an upgrade, so the existing
/// tables must keep their columns.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE IF NOT EXISTS purges (id INTEGER PRIMARY KEY, at, host, target);
    CREATE INDEX IF NOT EXISTS purges_by_time ON purges (at);
    CREATE TABLE IF NOT EXISTS nodes (name PRIMARY KEY, position, joined);
    CREATE TABLE IF NOT EXISTS fleets (source PRIMARY KEY, document, used);
    CREATE TABLE addresses (address PRIMARY KEY, name, start, position, left_at);"];

#[derive(Debug)]
struct CorruptionError(String);

impl std::fmt::Display for CorruptionError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub struct Database {
    directory: PathBuf,
    state: Mutex<State>,
    corruption_counter: IntCounter,
}

#[derive(Default)]
struct State {
    /// Opened lazily, so that a disk failure stops only purges and not the proxy.
    connection: Option<Connection>,
    /// Whether the whole file has been checked, which is slow and so done once.
    is_checked: bool,
}

impl Database {
    pub fn new(directory: PathBuf, corruption_counter: IntCounter) -> Self {
        Self { directory, state: Mutex::default(), corruption_counter }
    }

    /// If the file turns out to be damaged, `action` runs again on a new one.
    pub fn run<T>(&self, action: impl Fn(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let result = match self.try_run(&mut state, &action) {
            Err(error) if is_corruption(&error) => {
                self.quarantine_file(&error).and_then(|()| self.try_run(&mut state, &action))
            }
            result => result,
        };
        result.with_context(|| format!("the state in {}", self.directory.display()))
    }

    fn try_run<T>(
        &self,
        state: &mut State,
        action: impl Fn(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let mut connection = match state.connection.take() {
            Some(connection) => connection,
            None => self.open(&mut state.is_checked)?,
        };
        // After an error the file is opened again, in case the disk has been repaired.
        let value = action(&mut connection)?;
        state.connection = Some(connection);
        Ok(value)
    }

    fn open(&self, is_checked: &mut bool) -> Result<Connection> {
        crate::directory::create_private(&self.directory)?;
        let path = self.directory.join(FILE_NAME);
        if !*is_checked {
            check_file(&path)?;
            *is_checked = true;
        }
        let mut connection = Connection::open(path)?;
        // A file with no write-ahead log can still be read once its disk is read-only.
        connection.execute_batch("PRAGMA journal_mode = PERSIST")?;
        if get_version(&connection)? < MIGRATIONS.len() {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            // Read the version again: another process may have migrated the file since.
            for statements in &MIGRATIONS[get_version(&transaction)?..] {
                transaction.execute_batch(statements)?;
            }
            transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
            transaction.commit()?;
        }
        Ok(connection)
    }

    fn quarantine_file(&self, cause: &anyhow::Error) -> Result<()> {
        let new_name = format!("{FILE_NAME}.damaged-{}", UNIX_EPOCH.elapsed()?.as_secs());
        let new_path = self.directory.join(new_name);
        fs::rename(self.directory.join(FILE_NAME), &new_path)?;
        // The old file's journal must not be applied to the new one.
        match fs::remove_file(self.directory.join(format!("{FILE_NAME}-journal"))) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        self.corruption_counter.inc();
        log::error!(
            "{FILE_NAME} is damaged ({cause:#}) and was moved to {}; \
             empty any node that was owed purges",
            new_path.display()
        );
        Ok(())
    }
}

fn get_version(connection: &Connection) -> Result<usize> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(
        version as usize <= MIGRATIONS.len(),
        "{FILE_NAME} has version {version}, from a newer ketama-proxy; \
         this one reads up to version {}",
        MIGRATIONS.len()
    );
    Ok(version as usize)
}

/// Also checks the file size, because SQLite treats an empty file as a new database and pads a
/// partial page with zeros.
fn check_file(path: &Path) -> Result<()> {
    if !path.exists() {
        return Ok(());
    }
    let connection = Connection::open(path)?;
    let report: String = connection.query_row("PRAGMA quick_check(1)", (), |row| row.get(0))?;
    ensure!(report == "ok", CorruptionError(report));
    let page_bytes: u32 = connection.pragma_query_value(None, "page_size", |row| row.get(0))?;
    // By now SQLite has rolled back any interrupted write.
    let len = path.metadata()?.len();
    ensure!(
        len > 0 && len.is_multiple_of(page_bytes.into()),
        CorruptionError(format!(
            "its size, {len} bytes, is not a positive multiple of {page_bytes}"
        ))
    );
    Ok(())
}

fn is_corruption(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    error.is::<CorruptionError>()
        || matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

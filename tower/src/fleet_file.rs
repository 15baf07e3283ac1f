//! Keeps a router synchronized with a fleet file.

use std::{fmt::Display, fs::File, io::Read, path::PathBuf, time::Duration};

use compact_ketama::config::{Fleet, Format, MAX_FILE_BYTES};
use tokio::task::{AbortHandle, spawn_blocking};
use tower::BoxError;

use crate::backend::{Backend, Handle};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Applies a fleet file to the handle's router, now and whenever it changes. `connect` makes the
/// service for each new address. It needs the `serde` feature, and must be called within Tokio.
///
/// A later version that is invalid, or that removes too many nodes at once, is logged, and the
/// last good fleet stays active. To stop following the file, abort the task that is returned.
///
/// ```no_run
/// use compact_ketama::Kind;
/// use compact_ketama_tower::{Handle, follow_fleet_file};
/// use tonic::transport::Endpoint;
///
/// # #[tokio::main] async fn main() -> Result<(), tower::BoxError> {
/// follow_fleet_file(&Handle::new(Kind::V1)?, "fleet.toml", |addr| {
///     Endpoint::from_shared(format!("http://{addr}")).map(|endpoint| endpoint.connect_lazy())
/// })?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// If the file cannot be read or applied now.
pub fn follow_fleet_file<S: Send + Sync + 'static, E: Display>(
    handle: &Handle<S>,
    path: impl Into<PathBuf>,
    connect: impl FnMut(&str) -> Result<S, E> + Send + 'static,
) -> Result<AbortHandle, BoxError> {
    let mut follower = Follower {
        handle: handle.clone(),
        path: path.into(),
        connect,
        last_read: Ok(Vec::new()),
        is_handled: true,
    };
    let result = follower.read_file().and_then(|content| {
        follower.last_read = Ok(content.clone());
        follower.apply_content(&content).map_err(|error| error.to_string())
    });
    result.map_err(|error| format!("{}: {error}", follower.path.display()))?;

    let task = tokio::spawn(async move {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            // Reading a file and building a ring would both block the runtime.
            let Ok(updated_follower) = spawn_blocking(|| follower.check_file()).await else {
                return;
            };
            follower = updated_follower;
        }
    });
    Ok(task.abort_handle())
}

struct Follower<S, C> {
    handle: Handle<S>,
    path: PathBuf,
    connect: C,
    last_read: Result<Vec<u8>, String>,
    /// Whether `last_read` has been applied or rejected.
    is_handled: bool,
}

impl<S, E: Display, C: FnMut(&str) -> Result<S, E>> Follower<S, C> {
    /// The file may be partly written, so it is applied only when two consecutive reads match.
    fn check_file(mut self) -> Self {
        let read_result = self.read_file();
        if read_result != self.last_read {
            self.last_read = read_result;
            self.is_handled = false;
        } else if !self.is_handled {
            self.is_handled = true;
            if let Err(error) =
                read_result.map_err(BoxError::from).and_then(|content| self.apply_content(&content))
            {
                tracing::warn!(path = ?self.path, %error, "keeping the last good fleet");
            }
        }
        self
    }

    fn read_file(&self) -> Result<Vec<u8>, String> {
        let mut content = Vec::new();
        let result = File::open(&self.path)
            .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut content));
        result.map(|_| content).map_err(|error| error.to_string())
    }

    fn apply_content(&mut self, content: &[u8]) -> Result<(), BoxError> {
        let fleet = Fleet::parse(content, Format::from_path(&self.path)?)?;
        let router = self.handle.router();
        fleet.check_removals(&router.snapshot())?;
        let applied =
            fleet.apply_with(router, |spec, _| (self.connect)(spec.addr()).map(Backend::new))?;
        tracing::info!(path = ?self.path, %applied, "fleet applied");
        Ok(())
    }
}

//! Follows one key in etcd.
//!
//! A watch event only triggers a read, and each read gets the current value of the key. So a missed
//! event, a compacted revision or a restored backup cannot leave a proxy out of date.

use std::convert::Infallible;
use std::path::PathBuf;
use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use compact_ketama::config::MAX_FILE_BYTES;
use etcd_client::{Certificate, Client, ConnectOptions, GetOptions, Identity, TlsOptions};
use tokio::time::{sleep, timeout};

use crate::{follower::Follower, settings::Etcd, shared::Shared};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest time between reads. A watch on a lost connection or on a partitioned member reports
/// no error.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
const RECONNECT_DELAY: Duration = Duration::from_millis(500);
/// The largest fleet document, plus 1 MiB for the rest of the message.
const MAX_MESSAGE_BYTES: usize = MAX_FILE_BYTES + (1 << 20);

/// Tries each endpoint once, and returns the task that watches the key. If neither etcd nor the
/// store has a valid fleet, a new proxy starts without one. An upgrade fails instead, because it
/// would replace a proxy that is serving.
pub async fn follow(
    etcd: Etcd,
    shared: Arc<Shared>,
    is_upgrade: bool,
) -> Result<impl Future<Output = ()>> {
    ensure!(
        etcd.cert_file.is_some() == etcd.key_file.is_some(),
        "etcd: set both `cert_file` and `key_file`"
    );
    ensure!(
        etcd.user.is_some() == etcd.password_file.is_some(),
        "etcd: set both `user` and `password_file`"
    );
    let mut follower = Follower::new(shared, etcd.key.as_ref())?;
    let mut has_read_key = false;
    for endpoint in &etcd.endpoints {
        let options = create_connect_options(&etcd, endpoint)?;
        if !has_read_key {
            let first_read =
                async { read_key(&connect(endpoint, options).await?, &etcd.key, &follower).await };
            let read_result = first_read.await.context("etcd").flatten();
            has_read_key = read_result.is_ok();
            follower.handle_read(read_result);
        }
    }
    ensure!(
        follower.has_fleet() || !is_upgrade,
        "cannot upgrade: there is no valid fleet in etcd key {:?} or in the store",
        etcd.key
    );
    Ok(async move {
        for endpoint in etcd.endpoints.iter().cycle() {
            let Err(error) = watch_key(&etcd, endpoint, &mut follower).await;
            follower.handle_read(Err(error.context("etcd")));
            sleep(RECONNECT_DELAY).await;
        }
    })
}

async fn watch_key(etcd: &Etcd, endpoint: &str, follower: &mut Follower) -> Result<Infallible> {
    let client = connect(endpoint, create_connect_options(etcd, endpoint)?).await?;
    let key = &*etcd.key;
    follower.handle_read(read_key(&client, key, follower).await?);
    // The first message confirms the watch. The read that it triggers covers any change made before
    // the watch started.
    let mut watcher = client.watch_client().max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut watch = timeout(REQUEST_TIMEOUT, watcher.watch(key, None)).await??;
    loop {
        if let Ok(message) = timeout(POLL_INTERVAL, watch.message()).await {
            ensure!(
                message?.is_some_and(|message| !message.canceled()),
                "the watch on key {key:?} at {endpoint} was closed or canceled"
            );
        }
        follower.handle_read(read_key(&client, key, follower).await?);
    }
}

/// Reads the credential files on each call, so that a reconnection uses rotated credentials.
fn create_connect_options(etcd: &Etcd, endpoint: &str) -> Result<ConnectOptions> {
    let mut options = ConnectOptions::new();
    if let Some((user, password)) = etcd.user.as_ref().zip(read_optional_file(&etcd.password_file)?)
    {
        let password = password.trim_end_matches(['\r', '\n']);
        options = options.with_user(user, password).with_auto_token_refresh(true);
    }
    if !endpoint.starts_with("https://") {
        let has_certificates = etcd.ca_file.is_some() || etcd.cert_file.is_some();
        ensure!(!has_certificates, "etcd: certificates are set, but {endpoint:?} is not https://");
        return Ok(options);
    }
    let mut tls = match read_optional_file(&etcd.ca_file)? {
        Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(ca)),
        None => TlsOptions::new().with_native_roots(),
    };
    if let Some((cert, key)) =
        read_optional_file(&etcd.cert_file)?.zip(read_optional_file(&etcd.key_file)?)
    {
        tls = tls.identity(Identity::from_pem(cert, key));
    }
    Ok(options.with_tls(tls))
}

fn read_optional_file(path: &Option<PathBuf>) -> Result<Option<String>> {
    let Some(path) = path else { return Ok(None) };
    std::fs::read_to_string(path).map(Some).with_context(|| path.display().to_string())
}

async fn connect(endpoint: &str, options: ConnectOptions) -> Result<Client> {
    Ok(timeout(REQUEST_TIMEOUT, Client::connect([endpoint], Some(options))).await??)
}

/// The outer error is a failed request. The inner error is a missing key.
///
/// Until there is a fleet, the read is serializable, which needs no quorum. Later reads are
/// linearizable, so that a lagging member cannot return an older version.
async fn read_key(client: &Client, key: &str, follower: &Follower) -> Result<Result<Vec<u8>>> {
    let options =
        if follower.has_fleet() { None } else { Some(GetOptions::new().with_serializable()) };
    let mut reader = client.kv_client().max_decoding_message_size(MAX_MESSAGE_BYTES);
    let response = timeout(REQUEST_TIMEOUT, reader.get(key, options)).await??;
    let value = response.kvs().first().map(|pair| pair.value().to_vec());
    Ok(value.with_context(|| format!("etcd has no key {key:?}")))
}

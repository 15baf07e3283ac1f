//! The proxy's own settings. `pingora/proxy.toml` documents each one.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::{env, time::Duration};

use anyhow::{Result, bail};
use compact_ketama::{Needs, Policy};
use serde::{Deserialize, Deserializer, de::Error};

use crate::{database, directory::is_owned_by_user, rules::Rule};

#[derive(Deserialize)]
pub struct Settings {
    pub listen: SocketAddr,
    #[serde(default = "get_default_admin_addr")]
    pub admin: SocketAddr,
    #[serde(default = "get_core_count")]
    pub threads: NonZeroUsize,
    pub site: Option<String>,
    run_dir: Option<PathBuf>,
    state_dir: Option<PathBuf>,
    fleet: Option<PathBuf>,
    etcd: Option<Etcd>,
    #[serde(default)]
    pub allow_abrupt_removals: bool,
    #[serde(default)]
    pub purge_owners_only: bool,
    #[serde(default)]
    pub timeouts: Timeouts,
    #[serde(default)]
    pub rules: Vec<Rule>,
    #[serde(default)]
    pub tiers: Vec<Needs>,
    /// All remaining fields. `Policy` rejects unknown ones.
    #[serde(flatten, deserialize_with = "deserialize_policy")]
    pub policy: Policy,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    #[serde(with = "humantime_serde")]
    pub client: Duration,
    #[serde(with = "humantime_serde")]
    pub idle: Duration,
    #[serde(with = "humantime_serde")]
    pub connect: Duration,
    #[serde(with = "humantime_serde")]
    pub node: Duration,
    #[serde(with = "humantime_serde")]
    pub purge: Duration,
    #[serde(with = "humantime_serde")]
    pub grace: Duration,
    #[serde(with = "humantime_serde")]
    pub dns: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            client: Duration::from_secs(60),
            idle: Duration::from_secs(30),
            connect: Duration::from_secs(1),
            node: Duration::from_secs(60),
            purge: Duration::from_secs(5),
            grace: Duration::from_secs(300),
            dns: Duration::from_secs(30),
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "etcd"), expect(dead_code, reason = "parsed only to be refused by name"))]
pub struct Etcd {
    pub endpoints: Vec<String>,
    pub key: String,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
}

pub enum FleetSource {
    File(PathBuf),
    #[cfg(feature = "etcd")]
    Etcd(Etcd),
}

fn get_default_admin_addr() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 9090).into()
}

fn get_core_count() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

fn deserialize_policy<'de, D: Deserializer<'de>>(fields: D) -> Result<Policy, D::Error> {
    toml::Table::deserialize(fields)?.try_into().map_err(D::Error::custom)
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        let mut settings: Self = toml::from_str(&std::fs::read_to_string(path)?)?;
        let Timeouts { client, idle, connect, node, purge, dns, .. } = settings.timeouts;
        let timeouts = [
            ("client", client),
            ("idle", idle),
            ("connect", connect),
            ("node", node),
            ("purge", purge),
            ("dns", dns),
        ];
        for (name, timeout) in timeouts {
            if timeout.is_zero() {
                bail!("`timeouts.{name}` is 0, but only `grace` may be 0");
            }
        }
        let credential_paths = settings.etcd.iter_mut().flat_map(|etcd| {
            [&mut etcd.ca_file, &mut etcd.cert_file, &mut etcd.key_file, &mut etcd.password_file]
        });
        let other_paths = [&mut settings.fleet, &mut settings.run_dir, &mut settings.state_dir];
        // A relative path is relative to the directory of the settings file.
        for file in credential_paths.chain(other_paths).flatten() {
            *file = path.with_file_name("").join(&file);
        }
        Ok(settings)
    }

    pub fn get_run_directory(&self) -> PathBuf {
        self.run_dir.clone().unwrap_or_else(|| self.join_instance_name(env::temp_dir()))
    }

    pub fn get_state_directory(&self) -> PathBuf {
        if let Some(parent) = &self.state_dir {
            return self.join_instance_name(parent.clone());
        }
        // A daemon's user often does not own its home directory.
        let home = env::home_dir().filter(|home| is_owned_by_user(home));
        let default_directory = self
            .join_instance_name(home.map_or("/var/tmp".into(), |home| home.join(".local/state")));
        // `XDG_STATE_HOME` applies only if the default directory has no database yet.
        match env::var_os("XDG_STATE_HOME").map(PathBuf::from) {
            Some(parent)
                if parent.is_absolute()
                    && !default_directory.join(database::FILE_NAME).exists() =>
            {
                self.join_instance_name(parent)
            }
            _ => default_directory,
        }
    }

    /// The name includes `listen`, so that several proxies can share `parent`.
    fn join_instance_name(&self, parent: PathBuf) -> PathBuf {
        parent.join(format!("ketama-proxy-{}", self.listen))
    }

    pub fn get_fleet_source(&self) -> Result<FleetSource> {
        match (&self.fleet, &self.etcd) {
            (Some(path), None) => Ok(FleetSource::File(path.clone())),
            #[cfg(feature = "etcd")]
            (None, Some(etcd)) if etcd.endpoints.is_empty() => bail!("`etcd.endpoints` is empty"),
            #[cfg(feature = "etcd")]
            (None, Some(etcd)) => Ok(FleetSource::Etcd(etcd.clone())),
            #[cfg(not(feature = "etcd"))]
            (None, Some(_)) => bail!("`etcd` is set, but this build lacks the `etcd` feature"),
            _ => bail!("set either `fleet` or `etcd`"),
        }
    }
}

//! A caching tier's front proxy: routes by URL, follows a fleet file, and migrates between rings.

mod admin;
mod database;
mod destination;
mod directory;
mod endpoint;
#[cfg(feature = "etcd")]
mod etcd;
mod file;
mod follower;
mod headers;
mod metrics;
mod process;
mod proxy;
mod purge;
mod purge_log;
mod purge_worker;
mod roster;
mod rules;
mod settings;
mod shared;
mod store;

use std::{net::TcpListener, path::PathBuf, process::ExitCode, sync::Arc, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use compact_ketama::{Kind, Ring, Router};
use pingora_core::server::Server;
use pingora_core::server::configuration::{Opt, ServerConf};
use pingora_core::services::listening::Service;

use crate::process::{GracefulApp, create_background_service};
use crate::settings::{FleetSource, Settings};
use crate::{database::Database, purge_log::PurgeLog};
use crate::{metrics::Metrics, purge::Purger, rules::Rules, shared::Shared, store::Store};

/// Leaves room for `/upgrade.sock` within the length limit of a Unix socket path.
const MAX_RUN_DIR_BYTES: usize = 89;
/// The maximum number of idle upstream connections, summed over all threads.
const MAX_POOL_SIZE: usize = 1 << 15;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Routes requests to caches by URL, as a fleet file says.
#[derive(Parser)]
#[command(name = "ketama-proxy", version)]
struct Args {
    /// The proxy's settings, in TOML
    settings: PathBuf,
    /// Take over from the running proxy. Send that one SIGQUIT once this one has started
    #[arg(short, long)]
    upgrade: bool,
}

fn main() -> ExitCode {
    let filter = env_logger::Env::default().default_filter_or("warn,ketama_proxy=info");
    env_logger::init_from_env(filter);
    match create_server(&Args::parse()) {
        Ok(server) => server.run_forever(),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn create_server(args: &Args) -> Result<Server> {
    process::ignore_sighup()?;
    let settings =
        Settings::read(&args.settings).with_context(|| args.settings.display().to_string())?;
    // Pingora binds later, in the background, where a port in use would not stop the process.
    if !args.upgrade {
        for addr in [settings.listen, settings.admin] {
            TcpListener::bind(addr).with_context(|| format!("cannot listen on {addr}"))?;
        }
    }
    let run_dir = settings.get_run_directory();
    let descriptor_limit = process::raise_descriptor_limit();
    directory::create_private(&run_dir)
        .with_context(|| format!("`run_dir` {}", run_dir.display()))?;
    let run_dir_len = run_dir.as_os_str().len();
    ensure!(
        run_dir_len <= MAX_RUN_DIR_BYTES,
        "`run_dir` is too long for a socket's path: {run_dir_len} bytes, limit {MAX_RUN_DIR_BYTES}"
    );
    // A fleet of thousands of nodes needs several connections for each node.
    // Half of the descriptors go to the pool and a quarter to purges; clients get the rest.
    let pool_size = (descriptor_limit / 2).min(MAX_POOL_SIZE);
    let purge_connection_limit = (descriptor_limit / 4).min(MAX_POOL_SIZE);
    let conf = ServerConf {
        threads: settings.threads.get(),
        work_stealing: settings.threads.get() > 1,
        grace_period_seconds: Some(settings.timeouts.grace.as_secs()),
        upgrade_sock: run_dir.join("upgrade.sock").display().to_string(),
        upgrade_sock_connect_accept_max_retries: Some(30),
        // Pingora multiplies this by the thread count.
        upstream_keepalive_pool_size: pool_size / settings.threads,
        // The proxy stops retrying when no node is left or the retry timeout expires.
        max_retries: usize::MAX,
        ..ServerConf::default()
    };
    let opt = Opt { upgrade: args.upgrade, ..Opt::default() };
    let mut server = Server::new_with_opt_and_conf(opt, conf);

    let empty_ring = Ring::new(Kind::V1, [])?;
    let metrics = Metrics::new()?;
    let store = Store(Database::new(settings.get_state_directory(), metrics.state_damaged.clone()));
    let timeouts = settings.timeouts;
    let shared = Arc::new(Shared {
        router: match &settings.site {
            Some(site) => Router::at_site(empty_ring, site),
            None => Router::new(empty_ring),
        },
        rules: Rules::new(&settings.rules, &settings.tiers)?,
        purger: Purger::new(
            PurgeLog::start(store),
            timeouts,
            purge_connection_limit,
            metrics.purges_missed.clone(),
        ),
        metrics,
        settings,
        started_at: Instant::now(),
    });
    shared.router.on_health_change(shared.metrics.create_health_listener());

    // Load the purge log and the fleet first, so that an upgrade does not take over the listeners
    // before it can serve.
    let import_result = purge_worker::import_old_purges(&shared);
    if let Err(error) = shared.purger.log.refresh().and(import_result) {
        log::error!("cannot load the log of purges: {error:#}");
    }
    server.add_service(match shared.settings.get_fleet_source()? {
        FleetSource::File(path) => {
            create_background_service("fleet file", file::follow(path, shared.clone())?)
        }
        #[cfg(feature = "etcd")]
        FleetSource::Etcd(etcd) => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            create_background_service(
                "etcd",
                runtime.block_on(etcd::follow(etcd, shared.clone(), args.upgrade))?,
            )
        }
    });
    if args.upgrade {
        log::info!("waiting for the running proxy to be sent SIGQUIT");
    }
    server.bootstrap();
    server.add_service(create_background_service("resolver", run_resolver(shared.clone())));
    server.add_service(create_background_service(
        "purges",
        purge_worker::run(shared.clone(), args.upgrade),
    ));

    let proxy = pingora_proxy::http_proxy(&server.configuration, proxy::Proxy::new(shared.clone()));
    let mut public = Service::new("public".into(), GracefulApp { app: proxy.into(), timeouts });
    public.add_tcp(&shared.settings.listen.to_string());
    server.add_service(public);

    let mut admin = Service::new(
        "admin".into(),
        GracefulApp { app: admin::Admin(shared.clone()).into(), timeouts },
    );
    admin.threads = Some(1);
    admin.add_tcp(&shared.settings.admin.to_string());
    server.add_service(admin);
    Ok(server)
}

async fn run_resolver(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(shared.settings.timeouts.dns).await;
        endpoint::resolve_names(&shared.router.snapshot(), &endpoint::resolve_with_system);
    }
}

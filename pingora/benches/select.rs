//! `LoadBalancer::select` and its rebuild, with `Ketama` and with Pingora's `Consistent`.

#[allow(dead_code, reason = "shared with the library's benchmarks")]
#[path = "../../benches/common/harness.rs"]
mod harness;
#[allow(dead_code, reason = "shared with the library's benchmarks")]
#[path = "../../benches/common/inputs.rs"]
mod inputs;

use std::collections::BTreeSet;

use compact_ketama::Kind;
use compact_ketama_pingora::{Handle, Ketama};
use harness::{Job, compare_jobs};
use inputs::{DC, FLEETS, Fleet, Server, TINY, scale_to_v1_multiple};
use pingora_load_balancing::selection::consistent::KetamaConfig;
use pingora_load_balancing::selection::{BackendIter, BackendSelection, Consistent};
use pingora_load_balancing::{Backend, Backends, LoadBalancer, discovery::Static};

fn create_backends(servers: &[Server]) -> BTreeSet<Backend> {
    let create_backend = |(addr, weight): &Server| {
        Backend::new_with_weight(&addr.to_string(), *weight as usize).unwrap()
    };
    servers.iter().map(create_backend).collect()
}

fn create_select_job<'a, S>(
    keys: &'a [&'a [u8]],
    servers: &[Server],
    config: Option<S::Config>,
) -> Job<'a>
where
    S: BackendSelection<Iter: BackendIter> + 'static,
{
    let balancer = LoadBalancer::<S>::from_backends_with_config(
        Backends::new(Static::new(create_backends(servers))),
        config,
    );
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(balancer.update())
        .unwrap();
    Job::per_key(keys, move |key| balancer.select(key, 256).unwrap())
}

fn main() {
    harness::print_header();
    let keys = inputs::generate_default_keys();
    let extreme_fleets = [
        Fleet { name: "1 node", nodes: 1, ..TINY },
        Fleet { name: "65,536 nodes", nodes: 65_536, ..TINY },
    ];
    for fleet in FLEETS.into_iter().chain(extreme_fleets) {
        let name = format!("{} `select`", fleet.name);
        let servers = fleet.servers();
        let v1_servers = scale_to_v1_multiple(&servers, fleet.multiple);
        let handle = Handle::new(Kind::V3 { point_multiple: fleet.multiple }).unwrap();
        let v2_config = KetamaConfig { point_multiple: Some(fleet.multiple) };
        let ours = create_select_job::<Ketama>(&keys, &servers, Some(handle));
        let rivals = [
            create_select_job::<Consistent>(&keys, &v1_servers, None),
            create_select_job::<Consistent>(&keys, &servers, Some(v2_config)),
        ];
        compare_jobs(&name, &ours, &rivals, Some(if fleet.name == DC.name { 3.0 } else { 1.0 }));

        if fleet.nodes > 1 {
            let name = format!("{} selector rebuilt for one more backend", fleet.name);
            let backends = create_backends(&v1_servers);
            let _predecessor = Ketama::build(&create_backends(&v1_servers[1..]));
            let ours = Job::per_call(|| Ketama::build(&backends));
            let rival = Job::per_call(|| Consistent::build(&backends));
            compare_jobs(&name, &ours, &[rival], None);
        }
    }
}

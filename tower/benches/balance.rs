//! A request through `Balance`, beside tower's `p2c::Balance`, to backends that answer at once.

#[allow(dead_code, reason = "shared with the library's benchmarks")]
#[path = "../../benches/common/harness.rs"]
mod harness;
#[allow(dead_code, reason = "shared with the library's benchmarks")]
#[path = "../../benches/common/inputs.rs"]
mod inputs;

use std::convert::Infallible;
use std::hint::black_box;

use compact_ketama::{Kind, Needs, Policy};
use compact_ketama_tower::{Balance, Handle};
use harness::Job;
use tower::load::{CompleteOnResponse, PendingRequestsDiscover};
use tower::{Service, ServiceExt, balance::p2c, discover::ServiceList};

type Key = &'static [u8];

fn create_request_job<'a>(keys: &'a [Key], mut balance: impl Service<Key> + 'a) -> Job<'a> {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let send_all = move || {
        runtime.block_on(async {
            for key in keys {
                let Ok(ready) = balance.ready().await else {
                    panic!("poll_ready returned an error")
                };
                assert!(black_box(ready.call(key).await).is_ok());
            }
        });
    };
    Job::per_operation(keys.len(), send_all)
}

fn main() {
    harness::print_header();
    let keys = inputs::generate_keys(200_000, 24..=96);
    // The two rings are equally even.
    let kinds = [Kind::Smooth { point_multiple: 5 }, Kind::V3 { point_multiple: 160 }];
    for (kind, backend_count) in kinds
        .into_iter()
        .flat_map(|kind| [8, 2048, 20_480].map(|backend_count| (kind, backend_count)))
    {
        let backend =
            tower::service_fn(|key: Key| std::future::ready(Ok::<_, Infallible>(key.len())));
        let create_backends = || ServiceList::new(vec![backend; backend_count]);
        let name = format!("{backend_count} backends, {kind}, beside p2c");
        let rival = p2c::Balance::new(PendingRequestsDiscover::new(
            create_backends(),
            CompleteOnResponse::default(),
        ));
        let rival = create_request_job(&keys, rival);

        // Like p2c, a load factor tracks each backend's in-flight requests and selects by them.
        let handle = Handle::new(kind).unwrap();
        let ours =
            Balance::new(&handle, create_backends(), |key: &Key| ((*key).into(), Needs::NONE));
        let ours = create_request_job(
            &keys,
            ours.with_policy(Policy::default().with_load_factor(1.25).unwrap()),
        );
        harness::compare_jobs(&name, &ours, &[rival], Some(1.0));
    }
}

//! A Pingora proxy with one fixed upstream: the baseline for `ketama-proxy` in `throughput.py`.

use std::net::SocketAddr;

use pingora_core::server::{Server, configuration::ServerConf};
use pingora_core::{Result, upstreams::peer::HttpPeer};
use pingora_proxy::{ProxyHttp, Session};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

struct FixedUpstreamProxy(SocketAddr);

#[async_trait::async_trait]
impl ProxyHttp for FixedUpstreamProxy {
    type CTX = ();

    fn new_ctx(&self) {}

    async fn upstream_peer(&self, _: &mut Session, (): &mut ()) -> Result<Box<HttpPeer>> {
        Ok(Box::new(HttpPeer::new(self.0, false, String::new())?))
    }
}

fn main() -> anyhow::Result<()> {
    let [_, listen, upstream] = &Vec::from_iter(std::env::args())[..] else {
        anyhow::bail!("usage: fixed LISTEN UPSTREAM");
    };
    let mut server = Server::new_with_opt_and_conf(None, ServerConf::default());
    server.bootstrap();
    let mut proxy = pingora_proxy::http_proxy_service(
        &server.configuration,
        FixedUpstreamProxy(upstream.parse()?),
    );
    proxy.add_tcp(listen);
    server.add_service(proxy);
    server.run_forever()
}

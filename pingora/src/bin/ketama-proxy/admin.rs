//! The admin listener: metrics, readiness and purges.

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use compact_ketama::Snapshot;
use futures_util::future::{join, join_all};
use http::{Response, StatusCode};
use pingora_core::apps::http_app::ServeHttp;
use pingora_core::protocols::http::ServerSession;

use crate::{endpoint, process, purge::Delivery, rules::Url, shared::Shared};
use crate::{endpoint::SharedEndpoint, roster::Recipient, store::Purge};

pub struct Admin(pub Arc<Shared>);

#[async_trait]
impl ServeHttp for Admin {
    async fn response(&self, session: &mut ServerSession) -> Response<Vec<u8>> {
        let _guard = process::RequestGuard::default();
        let request = session.req_header();
        let router = &self.0.router;
        let (status, text) =
            match (request.method.as_str(), request.uri.path(), Url::from_request(request)) {
                ("GET", "/metrics", _) => match render_metrics(&self.0) {
                    Ok(text) => (StatusCode::OK, text),
                    Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
                },
                ("GET", "/ready", _) if process::is_stopping() => {
                    (StatusCode::SERVICE_UNAVAILABLE, "stopping\n".into())
                }
                ("GET", "/ready", _) if router.snapshot().current().nodes().is_empty() => {
                    (StatusCode::SERVICE_UNAVAILABLE, "no fleet yet\n".into())
                }
                ("GET", "/ready", _) => (StatusCode::OK, "ready\n".into()),
                ("PURGE", _, Some(url)) => purge_url(&self.0, &url).await,
                _ => (
                    StatusCode::NOT_FOUND,
                    "try GET /metrics, GET /ready, or PURGE with a URL's Host and path\n".into(),
                ),
            };
        let response =
            Response::builder().status(status).header("content-type", prometheus::TEXT_FORMAT);
        response
            .header("content-length", text.len())
            .body(text.into_bytes())
            .expect("the headers are valid")
    }
}

fn render_metrics(shared: &Shared) -> prometheus::Result<String> {
    let status = shared.router.get_status(shared.settings.policy, shared.started_at.elapsed());
    shared.metrics.render(&status, &shared.router.snapshot(), shared.purger.log.head())
}

/// Appends a purge to the log and waits for its delivery. The response has one line per node.
async fn purge_url(shared: &Shared, url: &Url<'_>) -> (StatusCode, String) {
    let Shared { router, rules, settings, purger, .. } = shared;
    let purge = &Purge::from(url);
    let id = match purger.log.append(purge.clone()).await {
        Ok(id) => id,
        Err(error) => return (StatusCode::SERVICE_UNAVAILABLE, format!("not stored: {error:#}\n")),
    };
    let snapshot = router.snapshot();
    let route = rules.route(router, url);
    let nodes: Vec<_> = if settings.purge_owners_only {
        route.owners().collect()
    } else {
        endpoint::iter_nodes(&snapshot).collect()
    };
    let node_deliveries = nodes.iter().map(|node| async move {
        let destination = node.payload().get_destination().context("its name does not resolve")?;
        purger.deliver_for_client(node.name(), &destination, id, purge).await
    });
    // Also wait for addresses that have left the fleet. Their failures do not affect the response.
    let recipients = purger.roster.get_recipients();
    let former_recipients = recipients
        .iter()
        .filter(|recipient| !settings.purge_owners_only && !is_in_fleet(&snapshot, recipient));
    let former_deliveries = former_recipients.map(|Recipient { name, destination, .. }| {
        purger.deliver_for_client(name, destination, id, purge)
    });
    let (results, _) =
        join(join_all(node_deliveries), join_all(Vec::from_iter(former_deliveries))).await;

    let mut is_complete = !nodes.is_empty();
    let mut text = String::new();
    for (node, result) in nodes.iter().zip(&results) {
        let summary = match result {
            Ok(Delivery::Purged | Delivery::NotFound) => "purged".into(),
            Ok(Delivery::Refused) => "refused; empty this node".into(),
            Err(error) => format!("queued until it returns: {error}"),
        };
        is_complete &= matches!(result, Ok(Delivery::Purged | Delivery::NotFound));
        text += &format!("{:?}: {summary}\n", node.name());
    }
    if !is_complete {
        (StatusCode::ACCEPTED, text)
    } else if results.iter().all(|result| matches!(result, Ok(Delivery::NotFound))) {
        (StatusCode::OK, "no node had this URL\n".into())
    } else {
        (StatusCode::OK, text)
    }
}

fn is_in_fleet(snapshot: &Snapshot<SharedEndpoint>, recipient: &Recipient) -> bool {
    let nodes = snapshot.rings().filter_map(|(_, ring)| ring.node(&recipient.name));
    let mut destinations = nodes.filter_map(|node| node.payload().get_destination());
    destinations.any(|destination| Arc::ptr_eq(&destination, &recipient.destination))
}

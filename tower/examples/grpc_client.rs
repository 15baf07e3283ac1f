//! A tonic client that keeps each user on one server. It calls gRPC's health service, for each user
//! on the command line.
//!
//! ```sh
//! cargo run -p compact-ketama-tower --all-features --example grpc_client fleet.toml user-1 user-2
//! ```

use std::{borrow::Cow, path::Path, time::Duration};

use compact_ketama::{Kind, Needs};
use compact_ketama_tower::{Attempt, Balance, Handle, HttpBalance, follow_fleet_file};
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::BoxError;

type Client = HealthClient<HttpBalance<Channel, Body>>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut args = std::env::args().skip(1);
    let fleet_path = args.next().ok_or("usage: grpc_client FLEET_FILE USER...")?;
    let mut client = create_client(fleet_path.as_ref())?;
    for user in args {
        println!("{user}: {}", check_health(&mut client, &user).await?);
    }
    Ok(())
}

/// The client follows the fleet file.
pub fn create_client(fleet_path: &Path) -> Result<Client, BoxError> {
    let handle = Handle::new(Kind::V1)?;
    follow_fleet_file(&handle, fleet_path, |addr| {
        let endpoint = Endpoint::from_shared(format!("http://{addr}"));
        endpoint.map(|endpoint| endpoint.connect_timeout(Duration::from_secs(1)).connect_lazy())
    })?;
    let balance = Balance::without_discovery(&handle, get_user)
        .with_attempt_timeout(Duration::from_secs(2))
        .with_queue(1000, Duration::from_secs(1))
        .for_http()
        .with_retries(2, 64 * 1024);
    Ok(HealthClient::new(balance))
}

fn get_user(request: &http::Request<Body>) -> (Cow<'_, [u8]>, Needs) {
    let user = request.headers().get("x-user").map(|value| value.as_bytes());
    (user.unwrap_or_default().into(), Needs::NONE)
}

/// Returns the name of the server that responded.
pub async fn check_health(client: &mut Client, user: &str) -> Result<String, BoxError> {
    let mut request = tonic::Request::new(HealthCheckRequest::default());
    request.metadata_mut().insert("x-user", user.parse()?);
    // The deadline covers the queue and every attempt.
    request.set_timeout(Duration::from_secs(5));
    let response = client.check(request).await?;
    Ok(response.extensions().get::<Attempt>().ok_or("the response names no attempt")?.node.clone())
}

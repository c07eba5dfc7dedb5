//! Copies of orders in Redis. An order never changes, and the service works without them.

use crate::order::Order;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::{AsyncTypedCommands, Client, RedisError};
use std::io;

const KEPT_SECONDS: u64 = 600;

/// Checks that Redis is there. No error shows the URL's password.
pub(crate) async fn prepare(url: &str) -> io::Result<Client> {
    let client = Client::open(url)
        .map_err(|error| io::Error::other(format!("bad --redis ({error}): use redis://HOST")))?;
    let ping = async { client.get_multiplexed_async_connection().await?.ping().await };
    ping.await.map_err(|error| {
        let at = client.get_connection_info().addr();
        io::Error::other(format!("cannot use Redis at {at}: {error}; start it, or fix --redis"))
    })?;
    Ok(client)
}

pub(crate) struct Cache(ConnectionManager);

impl Cache {
    pub(crate) fn new(client: Client) -> io::Result<Cache> {
        // While Redis is down, a call fails at once, and the next one tries again.
        let config = ConnectionManagerConfig::new().set_number_of_retries(0);
        ConnectionManager::new_lazy_with_config(client, config).map(Cache).map_err(io::Error::other)
    }

    /// `None` also if Redis fails.
    pub(crate) async fn find(&self, id: i64) -> Option<Order> {
        let json = self.0.clone().get(key(id)).await.inspect_err(warn).ok()??;
        serde_json::from_str(&json).ok()
    }

    pub(crate) async fn keep(&self, order: &Order) {
        let kept = self.0.clone().set_ex(key(order.id), order.to_json(), KEPT_SECONDS).await;
        kept.unwrap_or_else(|error| warn(&error));
    }
}

fn key(id: i64) -> String {
    format!("order:{id}")
}

fn warn(error: &RedisError) {
    log::warn!("Redis: {error}");
}

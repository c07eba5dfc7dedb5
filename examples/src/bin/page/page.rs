//! The part to copy: three calls, one budget, and nothing left running however it ends.

use crate::wire::{receive, send};
use ringfence::buf::Pool;
use ringfence::time::timeout;
use ringfence::{CancelHandle, Cancelled, ScopeError, scope, shield};
use ringfence_net::TcpStream;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

const GRACE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Page {
    pub(crate) profile: String,
    pub(crate) orders: String,
    pub(crate) recommendations: io::Result<String>,
}

pub(crate) async fn build_page(
    [users, shop]: [SocketAddr; 2],
    budget: Duration,
    caller: &CancelHandle,
) -> Result<Page, ScopeError<io::Error>> {
    let page = scope("page").timeout(budget).cancel_on(caller).fail_fast(async |s| {
        let profile = s.spawn("profile", fetch(users, "profile", s.pool()));
        let orders = s.spawn("orders", fetch(shop, "orders", s.pool()));
        // It gets half the budget, so that it can run out of time and the page does not.
        let extras = timeout(budget / 2, fetch(users, "recommendations", s.pool()));
        let extras = s.spawn_optional("recommendations", extras);
        Ok(Page { profile: profile.await?, orders: orders.await?, recommendations: extras.await? })
    });
    page.await
}

async fn fetch(backend: SocketAddr, what: &str, pool: Pool<'_>) -> io::Result<String> {
    let stream = TcpStream::connect(backend).await?;
    send(&stream, what).await?;
    let reply = receive(&stream, pool).await;
    if reply.as_ref().is_err_and(|error| Cancelled::from_io(error).is_some()) {
        // Cleanup that has to wait. The scope returns only after it.
        shield("call off", GRACE, send(&stream, "never mind")).await?;
    }
    reply
}

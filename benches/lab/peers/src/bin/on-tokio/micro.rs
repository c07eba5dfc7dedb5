use std::time::Duration;

use anyhow::Result;
use lab::micro::{self, BUDGET, Parked, Peer};
use tokio::net::UdpSocket;
use tokio::task::JoinSet;

pub struct Tokio;

impl Peer for Tokio {
    fn spawn<F: Future + 'static>(task: F) -> impl Future + 'static {
        tokio::task::spawn_local(task)
    }

    fn timeout(future: impl Future<Output = ()>) -> impl Future {
        tokio::time::timeout(BUDGET, future)
    }

    async fn sleep(duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    fn park(reads: usize, parked: &Parked) -> Result<impl Future<Output = ()>> {
        let mut tasks = JoinSet::new();
        for _ in 0..reads {
            let socket = micro::udp_socket()?;
            socket.set_nonblocking(true)?;
            let socket = UdpSocket::from_std(socket)?;
            tasks.spawn_local(parked.track(async move { socket.recv(&mut [0; 64]).await }));
        }
        Ok(async move { tasks.shutdown().await })
    }

    async fn turn() {
        micro::yield_once().await;
    }
}

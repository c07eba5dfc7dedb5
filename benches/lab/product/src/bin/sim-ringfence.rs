//! Ping-pong in ringfence's simulator.

use std::io;

use lab::ping_pong::{Job, MESSAGE, PORT, answer_jobs};
use ringfence::buf::Pool;
use ringfence::sim::{self, Network};
use ringfence::{Runtime, scope, time::sleep};
use ringfence_net::{TcpListener, TcpStream};

async fn pong(stream: TcpStream, pool: Pool<'_>, job: Job) -> io::Result<()> {
    for _ in 0..job.round_trips {
        stream.send_all(stream.read_exact(pool, MESSAGE.len()).await?).await?;
    }
    Ok(())
}

async fn ping(pool: Pool<'_>, job: Job) -> io::Result<()> {
    let stream = TcpStream::connect(("server", PORT)).await?;
    for _ in 0..job.round_trips {
        stream.send_all(&MESSAGE[..]).await?;
        assert_eq!(*stream.read_exact(pool, MESSAGE.len()).await?, MESSAGE);
    }
    Ok(())
}

async fn simulate(job: Job) -> io::Result<()> {
    sim::set_network(Network::new().latency(job.latency()..=job.latency()));
    sim::host("server").start(async move || {
        let listener = TcpListener::bind(([0; 4], PORT).into())?;
        let serving = scope("server").fail_fast(async |s| {
            for _ in 0..job.connections {
                s.spawn("pong", pong(listener.accept().await?.0, s.pool(), job));
            }
            io::Result::Ok(())
        });
        Ok(serving.await?)
    });
    sleep(std::time::Duration::from_millis(1)).await?;
    let client = scope("client").fail_fast(async |s| {
        (0..job.connections).for_each(|_| drop(s.spawn("ping", ping(s.pool(), job))));
        io::Result::Ok(())
    });
    Ok(client.await?)
}

fn main() -> anyhow::Result<()> {
    answer_jobs(|job, seed| {
        Ok(Runtime::builder().simulate(seed).build()?.block_on(simulate(job))?)
    })
}

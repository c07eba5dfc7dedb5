//! Ping-pong in turmoil. A tick is as long as the latency, so that no step is spent on waiting.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use lab::ping_pong::{Job, MESSAGE, PORT, answer_jobs};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use turmoil::net::{TcpListener, TcpStream};

async fn pong(mut stream: TcpStream, job: Job) -> io::Result<()> {
    let mut message = MESSAGE;
    for _ in 0..job.round_trips {
        stream.read_exact(&mut message).await?;
        stream.write_all(&message).await?;
    }
    Ok(())
}

async fn ping(job: Job) -> io::Result<()> {
    let (mut stream, mut answer) =
        (TcpStream::connect(("server", PORT)).await?, [0; MESSAGE.len()]);
    for _ in 0..job.round_trips {
        stream.write_all(&MESSAGE).await?;
        stream.read_exact(&mut answer).await?;
        assert_eq!(answer, MESSAGE);
    }
    Ok(())
}

async fn join(tasks: JoinSet<io::Result<()>>) -> turmoil::Result {
    Ok(tasks.join_all().await.into_iter().collect::<io::Result<()>>()?)
}

fn simulate(job: Job, seed: u64) -> anyhow::Result<()> {
    let mut sim = turmoil::Builder::new()
        .rng_seed(seed)
        .simulation_duration(Duration::from_secs(3600))
        .tick_duration(job.latency().max(Duration::from_millis(1)))
        .min_message_latency(job.latency())
        .max_message_latency(job.latency())
        .build();
    sim.host("server", move || async move {
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).await?;
        let mut tasks = JoinSet::new();
        for _ in 0..job.connections {
            tasks.spawn_local(pong(listener.accept().await?.0, job));
        }
        join(tasks).await
    });
    sim.client("client", async move {
        let mut tasks = JoinSet::new();
        (0..job.connections).for_each(|_| drop(tasks.spawn_local(ping(job))));
        join(tasks).await
    });
    sim.run().map_err(|error| anyhow::anyhow!("{error}"))
}

fn main() -> anyhow::Result<()> {
    answer_jobs(simulate)
}

//! Calls to Postgres and Redis on plain tokio and on a hosted one, and an echo beside an idle one.

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use lab::calls::{self, Job};
use redis::AsyncTypedCommands;
use redis::aio::MultiplexedConnection;
use ringfence::io::progress_timeout;
use ringfence::{Runtime, scope};
use ringfence_examples::ServerFlags;
use sqlx::{Connection, PgConnection};

#[derive(Parser)]
enum Command {
    /// Answer the jobs on standard input, with a connection to `url` for each task.
    Calls { runtime: Side, url: String },
    /// Serve echo, as the example does.
    Echo {
        /// Host a tokio that has nothing to do.
        #[arg(long)]
        tokio: bool,
        #[command(flatten)]
        flags: ServerFlags,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Side {
    Ringfence,
    Tokio,
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Calls { runtime: Side::Ringfence, url } => {
            Runtime::builder().tokio(true).build()?.block_on(serve(&url, in_a_scope))
        }
        Command::Calls { runtime: Side::Tokio, url } => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(serve(&url, in_tokios_tasks))
        }
        Command::Echo { tokio, flags } => echo(tokio, &flags),
    }
}

enum Store {
    Postgres(PgConnection),
    Redis(MultiplexedConnection),
}

impl Store {
    async fn connect(url: &str) -> Result<Store> {
        if !url.starts_with("redis:") {
            return Ok(Store::Postgres(PgConnection::connect(url).await?));
        }
        let mut redis = redis::Client::open(url)?.get_multiplexed_async_connection().await?;
        redis.set("key", "value").await?;
        Ok(Store::Redis(redis))
    }

    async fn call(&mut self, repeats: usize) -> Result<()> {
        for number in 0..repeats as i64 {
            let is_right = match self {
                Store::Postgres(postgres) => {
                    let query = sqlx::query_scalar::<_, i64>("select $1").bind(number);
                    query.fetch_one(&mut *postgres).await? == number
                }
                Store::Redis(redis) => redis.get("key").await?.is_some_and(|it| it == "value"),
            };
            ensure!(is_right, "a call gave the wrong answer");
        }
        Ok(())
    }
}

async fn serve(url: &str, run: impl AsyncFn(Job, &mut Vec<Store>) -> Result<()>) -> Result<()> {
    let mut stores = Vec::new();
    for job in calls::jobs() {
        let job = job?;
        stores.truncate(job.tasks);
        while stores.len() < job.tasks {
            stores.push(Store::connect(url).await?);
        }
        job.measure(run(job, &mut stores)).await?;
    }
    Ok(())
}

async fn in_a_scope(job: Job, stores: &mut Vec<Store>) -> Result<()> {
    let calls = stores.iter_mut().map(|store| store.call(job.repeats));
    let ended = scope("job").collect_all(calls).await;
    ended.map_err(|error| anyhow::anyhow!("{error}"))?.into_iter().collect()
}

async fn in_tokios_tasks(job: Job, stores: &mut Vec<Store>) -> Result<()> {
    let spawn = |mut store: Store| {
        tokio::spawn(async move { store.call(job.repeats).await.map(|()| store) })
    };
    for task in Vec::from_iter(stores.drain(..).map(spawn)) {
        stores.push(task.await??);
    }
    Ok(())
}

fn echo(tokio: bool, flags: &ServerFlags) -> Result<()> {
    flags.start()?.tokio(tokio).serve(async |stream, connection| {
        let progress = stream.as_ref().progress();
        let echoing = async {
            while let Some(buf) = stream.recv(connection.pool()).await? {
                stream.send_all(buf).await?;
            }
            Ok(())
        };
        progress_timeout(flags.idle_timeout, || progress.total(), echoing).await
    })?;
    Ok(())
}

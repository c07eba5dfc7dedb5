//! The simulator with several hosts: their programs, links and disks, and what a failure prints.

mod debugging;
mod disk_contract;
mod hosts;
mod links;
mod power_cuts;
mod programs;
mod udp;

use ringfence::sim::{self, Host};
use ringfence::time::sleep;
use ringfence::{Runtime, scope};
use ringfence_net::{TcpListener, TcpStream, accept_loop};
use ringfence_testkit::{SHORT, with_pool};
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// What the programs of hosts tell the test.
struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T> Log<T> {
    fn new() -> [Log<T>; 2] {
        let entries = Arc::<Mutex<_>>::default();
        [Log(entries.clone()), Log(entries)]
    }

    fn push(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

fn kind<T>(result: io::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// All that `observe` returns over many seeds.
fn outcomes<T: Ord>(observe: impl AsyncFn() -> T) -> Vec<T> {
    let run = |seed| Runtime::builder().simulate(seed).build().unwrap().block_on(observe());
    (0..200).map(run).collect::<BTreeSet<_>>().into_iter().collect()
}

fn panic_of(test: impl FnOnce()) -> String {
    let payload = catch_unwind(AssertUnwindSafe(test)).unwrap_err();
    payload
        .downcast::<String>()
        .map_or_else(|it| it.downcast::<&str>().unwrap().to_string(), |it| *it)
}

async fn wait_for_ever() -> io::Result<()> {
    let service = scope("service").fail_fast(async |s| {
        s.spawn("wor\nker", async { Ok(ringfence::sync::Event::new().wait().await?) });
        io::Result::Ok(())
    });
    Ok(service.await?)
}

async fn serve_echo() -> io::Result<()> {
    let listener = TcpListener::bind(([0; 4], 7).into())?;
    let Err(error) = accept_loop(&listener, 100, async |stream, connection| {
        while let Some(buf) = stream.recv(connection.pool()).await? {
            stream.send_all(buf).await?;
        }
        Ok(())
    })
    .await;
    Err(error)
}

/// A host that echoes on port 7, and a connection to it that has been served.
async fn echo_host(name: &str) -> (Host, TcpStream) {
    let host = sim::host(name).start(serve_echo);
    sleep(SHORT).await.unwrap();
    let stream = TcpStream::connect((name, 7)).await.unwrap();
    ping(&stream).await.unwrap();
    (host, stream)
}

async fn ping(stream: &TcpStream) -> io::Result<()> {
    stream.send_all("ping").await?;
    pong(stream).await
}

async fn pong(stream: &TcpStream) -> io::Result<()> {
    let read = scope("pong").fail_fast(async |s| {
        stream.read_exact(s.pool(), 4).await.map(|bytes| assert_eq!(&*bytes, b"ping"))
    });
    Ok(read.await?)
}

async fn received(stream: &TcpStream) -> Option<Vec<u8>> {
    with_pool(async |pool| Ok(stream.recv(pool).await?.map(|buf| buf.to_vec()))).await
}

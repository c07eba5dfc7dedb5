//! The service of the overload benchmark.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;

use lab::overload::{DEADLINE, DONE, FAILED, FAN_OUT, Flags, Request};
use ringfence::buf::{Buf, Pool};
use ringfence::{ScopeError, scope};
use ringfence_net::{Connection, TcpListener, TcpStream, accept_loop};

const MAX_CONNECTIONS: usize = 10_000;

pub async fn serve(flags: Flags) -> anyhow::Result<()> {
    let listener = TcpListener::from_std(lab::server::listen(flags.listen)?)?;
    let admitted = Cell::new(0);
    let answer = async |client: TcpStream, connection: Connection<'_>| {
        let pool = connection.pool();
        loop {
            let request = client.read_exact(pool, size_of::<Request>()).await?;
            let admit = admitted.get() < flags.limit;
            let done = admit && {
                admitted.update(|count| count + 1);
                let result = fan_out(flags.backend, &request).await;
                admitted.update(|count| count - 1);
                result.is_ok()
            };
            client.send_all(if done { &[DONE] } else { &[FAILED] }).await?;
        }
    };
    match accept_loop(&listener, MAX_CONNECTIONS, answer).await? {}
}

async fn fan_out(backend: SocketAddr, request: &Buf<'_>) -> Result<(), ScopeError<io::Error>> {
    let calls = scope("request").timeout(DEADLINE).fail_fast(async |s| {
        for _ in 0..FAN_OUT {
            s.spawn("call", call(backend, request.slice(..), s.pool()));
        }
        Ok(())
    });
    calls.await
}

async fn call(backend: SocketAddr, request: Buf<'_>, pool: Pool<'_>) -> io::Result<()> {
    let stream = TcpStream::connect(backend).await?;
    stream.send_all(request).await?;
    stream.read_exact(pool, 1).await.map(drop)
}

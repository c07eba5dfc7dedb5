//! Streams in the states that tests of cancellation need.

use crate::ANY_PORT;
use ringfence::buf::Pool;
use ringfence::io::Socket;
use ringfence::scope;
use ringfence::time::{now, sleep};
use ringfence_net::{TcpListener, TcpOptions, TcpStream};
use std::time::Duration;
use std::{io, net};

/// More bytes than a [`narrow_pair`] holds, so that sending them has to wait for the reader.
pub const TOO_MUCH: usize = 1 << 20;

/// Like [`pair`](crate::pair), with small socket buffers that do not grow.
pub async fn narrow_pair() -> (TcpStream, TcpStream) {
    let options = TcpOptions::new().nodelay(true).send_buffer_size(65_536).recv_buffer_size(65_536);
    let listener = options.bind(ANY_PORT).unwrap();
    let client = options.connect(listener.local_addr().unwrap()).await.unwrap();
    (client, listener.accept().await.unwrap().0)
}

/// A connection whose client is a blocking socket, which the runtime knows nothing of.
pub async fn pair_with_std() -> (net::TcpStream, TcpStream) {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let client = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    client.set_nodelay(true).unwrap();
    client.set_read_timeout(Some(crate::LONG)).unwrap();
    (client, listener.accept().await.unwrap().0)
}

/// Runs `test` with the pool of a scope that must succeed.
pub async fn with_pool<T>(test: impl AsyncFnOnce(Pool<'_>) -> io::Result<T>) -> T {
    scope("test").fail_fast(async |s| test(s.pool()).await).await.unwrap()
}

/// All that arrives until the peer has finished sending.
pub async fn recv_to_end(stream: &impl AsRef<Socket>, pool: Pool<'_>) -> io::Result<Vec<u8>> {
    let mut all = Vec::new();
    while let Some(buf) = stream.as_ref().recv(pool).await? {
        all.extend_from_slice(&buf);
    }
    Ok(all)
}

/// Lets the runtime run until `condition` holds.
pub async fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = now();
    while !condition() {
        assert!(now() - start < crate::LONG, "the condition never came true");
        sleep(Duration::from_millis(1)).await.unwrap();
    }
}

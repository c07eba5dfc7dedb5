//! Rows for making connections.

use super::streams::{Family, MESSAGE, Tcp, push, read_to_end};
use super::{Moment, Needs, Row, Seen};
use ringfence::buf::Pool;
use ringfence::io::Socket;
use ringfence_net::{TcpListener, TcpOptions};
use ringfence_testkit::ANY_PORT;
use std::cell::Cell;
use std::io;

/// A listener, and the two ends of a connection to it.
pub(super) struct Connection<F: Family, const ACCEPTS: bool> {
    listener: F::Listener,
    address: F::Address,
    client: Cell<Option<Socket>>,
    server: Cell<Option<Socket>>,
}

pub(super) type Accept<F> = Connection<F, true>;
pub(super) type Connect<F> = Connection<F, false>;

impl<F: Family, const ACCEPTS: bool> Connection<F, ACCEPTS> {
    fn listen() -> Self {
        let (listener, address) = F::listen();
        Connection { listener, address, client: Cell::default(), server: Cell::default() }
    }

    async fn accept(&self) -> io::Result<Socket> {
        Ok(self.listener.as_ref().accept().await?.0)
    }
}

impl<F: Family> Row for Accept<F> {
    async fn new() -> Self {
        Self::listen()
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        self.accept().await.map(|server| self.server.set(Some(server)))
    }

    async fn oblige(&self, _: Pool<'_>) {
        self.client.set(Some(match self.listener.as_ref().fd() {
            Some(_) => F::connect_directly(&self.address),
            None => F::connect(&self.address).await.unwrap(),
        }));
    }

    async fn verify(self, pool: Pool<'_>, seen: Seen) {
        if seen != Seen::Success {
            self.call(pool).await.expect("G5: the connection was lost");
        }
        push(&self.client.take().unwrap(), MESSAGE).await;
        assert_eq!(read_to_end(&self.server.take().unwrap(), pool, Vec::new()).await, MESSAGE);
    }
}

impl<F: Family> Row for Connect<F> {
    const NEEDS: Needs = Needs::Nothing;

    async fn new() -> Self {
        Self::listen()
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        F::connect(&self.address).await.map(|client| self.client.set(Some(client)))
    }

    /// A connect that did not succeed has left no connection, or one that is closed.
    async fn verify(self, pool: Pool<'_>, seen: Seen) {
        if seen != Seen::Success {
            self.call(pool).await.unwrap();
        }
        push(&self.client.take().unwrap(), MESSAGE).await;
        let next = async || read_to_end(&self.accept().await.unwrap(), pool, Vec::new()).await;
        let mut bytes = next().await;
        if bytes.is_empty() && seen != Seen::Success {
            bytes = next().await;
        }
        assert_eq!(bytes, MESSAGE);
    }
}

/// A connect that gets no answer. Linux would try again only after a second, so it never completes.
pub(super) struct StalledConnect {
    listener: TcpListener,
    in_the_way: Socket,
}

impl Row for StalledConnect {
    const MOMENTS: &[Moment] = &[Moment::BeforeSubmission, Moment::InFlight];

    async fn new() -> Self {
        let listener = TcpOptions::new().backlog(0).bind(ANY_PORT).unwrap();
        let in_the_way = Tcp::connect(&listener.local_addr().unwrap()).await.unwrap();
        StalledConnect { listener, in_the_way }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        Tcp::connect(&self.listener.local_addr()?).await.map(drop)
    }

    /// With room again, the next to be accepted is a new client, and not the one that gave up.
    async fn verify(self, _: Pool<'_>, _: Seen) {
        let address = |socket: &Socket| socket.local_addr().unwrap().as_ip().unwrap();
        assert_eq!(self.listener.accept().await.unwrap().1, address(&self.in_the_way));
        let later = Tcp::connect(&self.listener.local_addr().unwrap()).await.unwrap();
        assert_eq!(self.listener.accept().await.unwrap().1, address(&later));
    }
}

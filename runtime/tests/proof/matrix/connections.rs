//! Rows for making connections.

use super::streams::{Family, MESSAGE, Tcp, push, read_to_end};
use super::{Moment, Needs, Row, Seen};
use ringfence::buf::Pool;
use ringfence::io::Socket;
use ringfence_net::{TcpListener, TcpOptions};
use ringfence_testkit::{ANY_PORT, abstract_name};
use std::cell::Cell;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};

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

/// A race between an address that stalls and one that answers. A loser that stayed open would show
/// in the count of descriptors.
pub(super) struct ConnectToSeveral {
    stalled: StalledConnect,
    answering: Connect<Tcp>,
}

impl Row for ConnectToSeveral {
    const NEEDS: Needs = Needs::Nothing;
    const ANSWER_STANDS: bool = false;

    async fn new() -> Self {
        ConnectToSeveral { stalled: StalledConnect::new().await, answering: Connection::listen() }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        let addresses = [self.stalled.listener.local_addr()?, self.answering.address];
        let client =
            TcpOptions::new().stagger(std::time::Duration::ZERO).connect(addresses).await?;
        self.answering.client.set(Some(client.into()));
        Ok(())
    }

    async fn verify(self, pool: Pool<'_>, seen: Seen) {
        self.answering.verify(pool, seen).await;
        self.stalled.verify(pool, seen).await;
    }
}

/// A connect that waits for room in a Unix listener's backlog.
pub(super) struct CrowdedConnect {
    listener: UnixListener,
    _in_the_way: UnixStream,
}

impl Row for CrowdedConnect {
    const ANSWER_STANDS: bool = false;

    async fn new() -> Self {
        let listener = UnixListener::bind_addr(&abstract_name()).unwrap();
        socket2::SockRef::from(&listener).listen(0).unwrap();
        listener.set_nonblocking(true).unwrap();
        let _in_the_way = UnixStream::connect_addr(&listener.local_addr().unwrap()).unwrap();
        CrowdedConnect { listener, _in_the_way }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        ringfence_net::UnixStream::connect_addr(&self.listener.local_addr()?).await.map(drop)
    }

    async fn oblige(&self, _: Pool<'_>) {
        self.listener.accept().unwrap();
    }

    async fn verify(self, _: Pool<'_>, seen: Seen) {
        assert_eq!(self.listener.accept().is_ok(), seen == Seen::Success, "G4");
    }
}

//! Rows for the two directions of a stream socket.

use super::{Needs, Row, Seen};
use bytes::Bytes;
use ringfence::buf::{Buf, Pool};
use ringfence::fs::{File, OpenOptions};
use ringfence::io::Socket;
use ringfence::task::yield_now;
use ringfence::time::timeout;
use ringfence_net::{TcpListener, TcpOptions, UnixListener, UnixStream};
use ringfence_testkit::{ANY_PORT, SHORT, abstract_name, scratch};
use socket2::SockRef;
use std::cell::RefCell;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::os::unix::net;
use std::sync::{Arc, LazyLock};

pub(super) const MESSAGE: &[u8] = b"every byte counts";

/// More than a connection or a pipe holds.
pub(super) static FLOOD: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..=250).collect::<Vec<u8>>().repeat(4096));

pub(super) trait Family: 'static {
    type Address;
    type Listener: AsRef<Socket>;

    fn listen() -> (Self::Listener, Self::Address);

    async fn connect(address: &Self::Address) -> io::Result<Socket>;

    /// Connects without the driver.
    fn connect_directly(address: &Self::Address) -> Socket;

    async fn pair() -> (Socket, Socket) {
        let (listener, address) = Self::listen();
        let client = Self::connect(&address).await.unwrap();
        (client, listener.as_ref().accept().await.unwrap().0)
    }
}

pub(super) struct Tcp;
pub(super) struct Unix;

impl Family for Tcp {
    type Address = SocketAddr;
    type Listener = TcpListener;

    fn listen() -> (Self::Listener, SocketAddr) {
        let listener = Self::Listener::bind(ANY_PORT).unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    async fn connect(address: &SocketAddr) -> io::Result<Socket> {
        // A fixed send buffer, since the kernel would let it grow to hold the whole flood.
        let options = TcpOptions::new().nodelay(true).send_buffer_size(64 * 1024);
        options.connect(*address).await.map(Socket::from)
    }

    fn connect_directly(address: &SocketAddr) -> Socket {
        Socket::from_fd(std::net::TcpStream::connect(address).unwrap().into()).unwrap()
    }
}

impl Family for Unix {
    type Address = net::SocketAddr;
    type Listener = UnixListener;

    fn listen() -> (UnixListener, net::SocketAddr) {
        let address = abstract_name();
        (UnixListener::bind_addr(&address).unwrap(), address)
    }

    async fn connect(address: &net::SocketAddr) -> io::Result<Socket> {
        UnixStream::connect_addr(address).await.map(Socket::from)
    }

    fn connect_directly(address: &net::SocketAddr) -> Socket {
        Socket::from_fd(net::UnixStream::connect_addr(address).unwrap().into()).unwrap()
    }
}

/// Sends a few bytes, without the driver if the socket is real.
pub(super) async fn push(socket: &Socket, bytes: &'static [u8]) {
    match socket.fd() {
        Some(fd) => assert_eq!(SockRef::from(&fd).send(bytes).unwrap(), bytes.len()),
        None => socket.send_all(bytes).await.unwrap(),
    }
}

pub(super) async fn read_to_end(socket: &Socket, pool: Pool<'_>, mut bytes: Vec<u8>) -> Vec<u8> {
    while let Some(buf) = socket.recv(pool).await.unwrap() {
        bytes.extend_from_slice(&buf);
    }
    bytes
}

/// Checks a send of [`FLOOD`] against what its peer received.
pub(super) fn check_sent(received: &[u8], sent: u64, unsent: Option<Vec<u8>>, seen: Seen) {
    assert_eq!(received.len() as u64, sent, "G5: bytes at the peer, against `bytes_sent`");
    let (head, rest) = FLOOD.split_at(received.len());
    assert!(received == head, "G5: the peer has other bytes");
    let is_half_sent = !(head.is_empty() || rest.is_empty());
    assert!(unsent.as_deref() == is_half_sent.then_some(rest), "G5: the unsent rest");
    assert!(seen == Seen::Nothing || rest.is_empty() == (seen == Seen::Success), "G4: {seen:?}");
}

/// `recv`, or a `read_exact` whose first bytes have come.
pub(super) struct Recv<F, const EXACT: bool> {
    ours: Socket,
    peer: Socket,
    received: RefCell<Vec<u8>>,
    family: PhantomData<F>,
}

impl<F: Family, const EXACT: bool> Recv<F, EXACT> {
    const EARLY: usize = if EXACT { 5 } else { 0 };
}

impl<F: Family, const EXACT: bool> Row for Recv<F, EXACT> {
    const ANSWER_STANDS: bool = !EXACT;

    async fn new() -> Self {
        let (peer, ours) = F::pair().await;
        push(&peer, &MESSAGE[..Self::EARLY]).await;
        Recv { ours, peer, received: RefCell::default(), family: PhantomData }
    }

    async fn call(&self, pool: Pool<'_>) -> io::Result<()> {
        let buf = match EXACT {
            true => self.ours.read_exact(pool, MESSAGE.len()).await?,
            false => self.ours.recv(pool).await?.unwrap(),
        };
        self.received.replace(buf.to_vec());
        Ok(())
    }

    async fn oblige(&self, _: Pool<'_>) {
        push(&self.peer, &MESSAGE[Self::EARLY..]).await;
    }

    async fn verify(self, pool: Pool<'_>, seen: Seen) {
        assert_eq!(self.ours.was_interrupted(), seen != Seen::Success);
        drop(self.peer);
        assert_eq!(read_to_end(&self.ours, pool, self.received.take()).await, MESSAGE, "G5");
    }
}

/// `send_all` or `send_vectored`, of more than the peer has room for.
pub(super) struct Send<F, const VECTORED: bool> {
    ours: Socket,
    peer: Socket,
    received: RefCell<Vec<u8>>,
    /// Shared with the payload, for as long as anything holds that.
    lent: Arc<()>,
    family: PhantomData<F>,
}

struct Loan(#[expect(dead_code)] Arc<()>);

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &FLOOD
    }
}

/// Reads what a real socket has, without the driver.
fn pull(socket: &Socket, received: &RefCell<Vec<u8>>) {
    let fd = socket.fd().unwrap();
    if let Err(error) = (&*SockRef::from(&fd)).read_to_end(&mut received.borrow_mut()) {
        assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
    }
}

impl<F: Family, const VECTORED: bool> Row for Send<F, VECTORED> {
    const NEEDS: Needs = Needs::Draining;

    async fn new() -> Self {
        let (ours, peer) = F::pair().await;
        Send { ours, peer, received: RefCell::default(), lent: Arc::default(), family: PhantomData }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        let whole = Buf::from(Bytes::from_owner(Loan(self.lent.clone())));
        match VECTORED {
            true => self.ours.send_vectored([whole.slice(..999), whole.slice(999..)]).await,
            false => self.ours.send_all(whole).await,
        }
    }

    async fn oblige(&self, pool: Pool<'_>) {
        if self.peer.fd().is_some() {
            pull(&self.peer, &self.received);
            return yield_now().await.unwrap();
        }
        // The send may be cancelled before it has sent anything.
        let recv = timeout(SHORT, self.peer.recv(pool));
        if let Ok(buf) = recv.await {
            self.received.borrow_mut().extend_from_slice(&buf.unwrap());
        }
    }

    async fn verify(self, pool: Pool<'_>, seen: Seen) {
        assert_eq!(Arc::strong_count(&self.lent), 1, "G1: the buffer is still held");
        let (sent, unsent) = (self.ours.bytes_sent(), self.ours.take_unsent());
        drop(self.ours);
        check_sent(&read_to_end(&self.peer, pool, self.received.take()).await, sent, unsent, seen);
    }

    fn verify_without_runtime(self) {
        assert_eq!(Arc::strong_count(&self.lent), 1, "G12: the buffer was leaked");
        let (sent, unsent) = (self.ours.bytes_sent(), self.ours.take_unsent());
        drop(self.ours);
        if let Some(fd) = self.peer.fd() {
            SockRef::from(&fd).set_nonblocking(false).unwrap();
            pull(&self.peer, &self.received);
            check_sent(&self.received.take(), sent, unsent, Seen::Nothing);
        }
    }
}

/// `send_file` of more than the peer has room for. A direct file is copied, so its pieces are requests.
pub(super) struct SendFile<const DIRECT: bool> {
    ours: Socket,
    peer: Socket,
    file: File,
    received: RefCell<Vec<u8>>,
}

impl<const DIRECT: bool> Row for SendFile<DIRECT> {
    const NEEDS: Needs = Needs::Draining;
    const ANSWER_STANDS: bool = false;

    async fn new() -> Self {
        let (directory, (ours, peer)) = (scratch(), Tcp::pair().await);
        std::fs::write(directory.join("file"), &*FLOOD).unwrap();
        let file = OpenOptions::new().read(true).direct(DIRECT).open(directory.join("file")).await;
        SendFile { ours, peer, file: file.unwrap(), received: RefCell::default() }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        self.ours.send_file(&self.file, 0..FLOOD.len() as u64).await
    }

    async fn oblige(&self, _: Pool<'_>) {
        pull(&self.peer, &self.received);
        yield_now().await.unwrap();
    }

    async fn verify(self, pool: Pool<'_>, seen: Seen) {
        let (sent, rest) = (self.ours.bytes_sent(), self.ours.take_unsent_range());
        assert!(rest.as_ref().is_none_or(|rest| *rest == (sent..FLOOD.len() as u64)), "G5");
        // A piece that was in flight at a drop may have left all of the range, or none.
        let rest = rest.filter(|rest| rest.start > 0 && !rest.is_empty());
        let unsent = rest.map(|rest| FLOOD[rest.start as usize..].to_vec());
        assert_eq!(self.ours.take_unsent(), None);
        drop(self.ours);
        check_sent(&read_to_end(&self.peer, pool, self.received.take()).await, sent, unsent, seen);
    }
}

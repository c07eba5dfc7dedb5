//! Rows for what waits for readiness: datagrams, pipes and other descriptors.

use super::streams::{FLOOD, MESSAGE, check_sent};
use super::{Needs, Row, Seen};
use nix::sys::eventfd::EventFd;
use ringfence::buf::Pool;
use ringfence::io::{Descriptor, Interest, PipeReader, PipeWriter};
use ringfence::task::yield_now;
use ringfence_net::{RecvBatch, Transmit, UdpSocket, UnixDatagram};
use ringfence_testkit::ANY_PORT;
use std::cell::{Cell, RefCell};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net;

pub(super) const PLAIN: u8 = 0;
pub(super) const AHEAD: u8 = 1;
pub(super) const BATCH: u8 = 2;

pub(super) struct UdpRecv<const WAY: u8> {
    ours: UdpSocket,
    peer: std::net::UdpSocket,
    received: RefCell<Vec<Vec<u8>>>,
}

impl<const WAY: u8> Row for UdpRecv<WAY> {
    const ANSWER_STANDS: bool = false;

    async fn new() -> Self {
        let (ours, peer) = (UdpSocket::bind(ANY_PORT), std::net::UdpSocket::bind(ANY_PORT));
        let (ours, peer) = (ours.unwrap(), peer.unwrap());
        peer.connect(ours.local_addr().unwrap()).unwrap();
        if WAY == AHEAD {
            ours.receive_ahead().unwrap();
        }
        UdpRecv { ours, peer, received: RefCell::default() }
    }

    async fn call(&self, pool: Pool<'_>) -> io::Result<()> {
        if WAY == BATCH {
            let mut batch = RecvBatch::new(2);
            self.ours.recv_batch(&mut batch).await?;
            self.received.borrow_mut().extend(batch.iter().map(|it| it.bytes.to_vec()));
            return Ok(());
        }
        let datagram = self.ours.recv(pool, 64).await?;
        self.received.borrow_mut().push(datagram.buf.to_vec());
        Ok(())
    }

    async fn oblige(&self, _: Pool<'_>) {
        self.peer.send(MESSAGE).unwrap();
    }

    async fn verify(self, pool: Pool<'_>, _: Seen) {
        self.peer.send(b"last").unwrap();
        while self.received.borrow().last().is_none_or(|last| last != b"last") {
            self.call(pool).await.unwrap();
        }
        assert_eq!(self.received.take(), [MESSAGE, b"last"], "G5");
    }
}

/// A batch that takes several calls, and more than one turn.
pub(super) struct UdpSendBatch {
    ours: UdpSocket,
    peer: UdpSocket,
    batch: Cell<Vec<Transmit<'static>>>,
}

impl UdpSendBatch {
    const DATAGRAMS: usize = 3000;
}

impl Row for UdpSendBatch {
    const NEEDS: Needs = Needs::Nothing;
    const ANSWER_STANDS: bool = false;

    async fn new() -> Self {
        let [ours, peer] = [(); 2].map(|()| UdpSocket::bind(ANY_PORT).unwrap());
        ours.connect(peer.local_addr().unwrap()).unwrap();
        // So that all fits its buffer.
        peer.receive_ahead().unwrap();
        let all = Transmit::new(&FLOOD[..Self::DATAGRAMS]).segment_size(1);
        UdpSendBatch { ours, peer, batch: Cell::new(vec![all]) }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        struct Lent<'a>(Vec<Transmit<'static>>, &'a UdpSendBatch);
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                self.1.batch.set(std::mem::take(&mut self.0));
            }
        }
        self.ours.send_batch(&mut Lent(self.batch.take(), self).0).await
    }

    async fn verify(self, pool: Pool<'_>, seen: Seen) {
        let (rest, mut arrived) = (self.batch.take(), Vec::new());
        assert!(seen == Seen::Nothing || rest.is_empty() == (seen == Seen::Success), "G4");
        self.ours.send([]).await.unwrap();
        while let [byte] = *self.peer.recv(pool, 8).await.unwrap().buf {
            arrived.push(byte);
        }
        arrived.extend(rest.iter().flat_map(Transmit::bytes));
        assert!(arrived == FLOOD[..Self::DATAGRAMS], "G5");
    }
}

/// A send to a receiver that is full.
pub(super) struct DatagramSend {
    ours: UnixDatagram,
    peer: net::UnixDatagram,
    arrived: Cell<usize>,
}

impl Row for DatagramSend {
    const ANSWER_STANDS: bool = false;

    async fn new() -> Self {
        let (ours, peer) = net::UnixDatagram::pair().unwrap();
        [&ours, &peer].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        while ours.send(&[0; 8192]).is_ok() {}
        DatagramSend { ours: UnixDatagram::from_std(ours).unwrap(), peer, arrived: Cell::new(0) }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        self.ours.send(MESSAGE).await
    }

    async fn oblige(&self, _: Pool<'_>) {
        let mut buf = [0; 64];
        while let Ok(len) = self.peer.recv(&mut buf) {
            self.arrived.update(|count| count + usize::from(&buf[..len] == MESSAGE));
        }
    }

    async fn verify(self, pool: Pool<'_>, seen: Seen) {
        yield_now().await.unwrap();
        self.oblige(pool).await;
        assert_eq!(self.arrived.get(), usize::from(seen == Seen::Success), "G4");
    }
}

pub(super) struct PipeRecv {
    ours: PipeReader,
    peer: io::PipeWriter,
    received: RefCell<Vec<u8>>,
}

impl Row for PipeRecv {
    const ANSWER_STANDS: bool = false;

    async fn new() -> Self {
        let (ours, peer) = io::pipe().unwrap();
        PipeRecv {
            ours: PipeReader::from_fd(ours.into()).unwrap(),
            peer,
            received: RefCell::default(),
        }
    }

    async fn call(&self, pool: Pool<'_>) -> io::Result<()> {
        let buf = self.ours.recv(pool).await?.unwrap();
        self.received.replace(buf.to_vec());
        Ok(())
    }

    async fn oblige(&self, _: Pool<'_>) {
        (&self.peer).write_all(MESSAGE).unwrap();
    }

    async fn verify(self, pool: Pool<'_>, _: Seen) {
        drop(self.peer);
        let rest = self.ours.recv(pool).await.unwrap().map_or(Vec::new(), |buf| buf.to_vec());
        assert_eq!([self.received.take(), rest].concat(), MESSAGE, "G5");
    }
}

pub(super) struct PipeSend {
    ours: PipeWriter,
    peer: io::PipeReader,
    received: RefCell<Vec<u8>>,
}

impl PipeSend {
    fn check(mut self, seen: Seen) {
        let (sent, unsent) = (self.ours.bytes_sent(), self.ours.take_unsent());
        drop(self.ours);
        self.peer.read_to_end(self.received.get_mut()).unwrap();
        check_sent(self.received.get_mut(), sent, unsent, seen);
    }
}

impl Row for PipeSend {
    const ANSWER_STANDS: bool = false;

    async fn new() -> Self {
        let (peer, ours) = io::pipe().unwrap();
        PipeSend {
            ours: PipeWriter::from_fd(ours.into()).unwrap(),
            peer,
            received: RefCell::default(),
        }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        self.ours.send_all(FLOOD.as_slice()).await
    }

    async fn oblige(&self, _: Pool<'_>) {
        let mut waiting = (&self.peer).take(self.ours.bytes_sent());
        waiting.read_to_end(&mut self.received.borrow_mut()).unwrap();
    }

    async fn verify(self, _: Pool<'_>, seen: Seen) {
        self.check(seen);
    }

    fn verify_without_runtime(self) {
        self.check(Seen::Nothing);
    }
}

/// A plain wait, on an eventfd.
pub(super) struct Readiness {
    ours: Descriptor,
    peer: EventFd,
}

impl Row for Readiness {
    async fn new() -> Self {
        let peer = EventFd::new().unwrap();
        Readiness {
            ours: Descriptor::from_fd(peer.as_fd().try_clone_to_owned().unwrap()).unwrap(),
            peer,
        }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        self.ours.ready(Interest::Read).await
    }

    async fn oblige(&self, _: Pool<'_>) {
        self.peer.write(7).unwrap();
    }

    async fn verify(self, pool: Pool<'_>, _: Seen) {
        self.call(pool).await.expect("the readiness was lost");
        assert_eq!(self.peer.read(), Ok(7));
    }
}

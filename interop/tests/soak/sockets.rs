//! Clients on plain sockets, which are slow, half-close or vanish.

use crate::ledger::Ledger;
use crate::service::Target;
use crate::{LARGE, MEDIUM, SMALL};
use fastrand::Rng;
use ringfence_net::tls::rustls::{ClientConnection, StreamOwned};
use ringfence_testkit::{LONG, patterned};
use socket2::SockRef;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread::sleep;
use std::time::Duration;

trait Stream: Read + Write {
    fn tcp(&self) -> &TcpStream;

    fn finish_sending(&mut self) -> io::Result<()> {
        self.tcp().shutdown(Shutdown::Write)
    }
}

impl Stream for TcpStream {
    fn tcp(&self) -> &TcpStream {
        self
    }
}

impl Stream for StreamOwned<ClientConnection, TcpStream> {
    fn tcp(&self) -> &TcpStream {
        &self.sock
    }

    fn finish_sending(&mut self) -> io::Result<()> {
        self.conn.send_close_notify();
        self.flush()?;
        self.sock.shutdown(Shutdown::Write)
    }
}

struct Request {
    id: usize,
    size: usize,
    bytes: Vec<u8>,
}

impl Request {
    fn new(ledger: &Ledger, upload: usize, size: usize) -> Request {
        let id = ledger.new_ids(1).start;
        let head =
            format!("POST /{id}/{size} HTTP/1.1\r\nhost: soak\r\ncontent-length: {upload}\r\n\r\n");
        Request { id, size, bytes: [head.into_bytes(), patterned(upload)].concat() }
    }

    fn any(ledger: &Ledger, rng: &mut Rng) -> Request {
        let size = if rng.usize(..40) == 0 { LARGE } else { [SMALL, MEDIUM][rng.usize(..2)] };
        Request::new(ledger, [0, SMALL, MEDIUM][rng.usize(..3)], size)
    }
}

struct Client<'l> {
    stream: BufReader<Box<dyn Stream>>,
    ledger: &'l Ledger,
}

impl<'l> Client<'l> {
    fn connect(target: &Target, ledger: &'l Ledger) -> io::Result<Client<'l>> {
        let tcp = TcpStream::connect(target.addr)?;
        tcp.set_read_timeout(Some(LONG))
            .and(tcp.set_write_timeout(Some(LONG)))
            .and(tcp.set_nodelay(true))?;
        let stream: Box<dyn Stream> = match &target.tls {
            Some((_, config)) => {
                let tls = ClientConnection::new(config.clone(), target.addr.ip().into()).unwrap();
                Box::new(StreamOwned::new(tls, tcp))
            }
            None => Box::new(tcp),
        };
        Ok(Client { stream: BufReader::new(stream), ledger })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.get_mut().write_all(bytes)?;
        self.stream.get_mut().flush()
    }

    /// Reads and checks the answer, with `pause` before each 64 KiB. Tells whether the connection stays open.
    fn read_answer(&mut self, request: &Request, pause: Duration) -> io::Result<bool> {
        let (Request { id, size, .. }, mut head) = (request, String::new());
        while !head.ends_with("\r\n\r\n") {
            if self.stream.read_line(&mut head)? == 0 {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    format!("{id}: {head:?}"),
                ));
            }
        }
        let marks = [format!("x-id: {id}\r\n"), format!("content-length: {size}\r\n")];
        let is_right =
            head.starts_with("HTTP/1.1 200 ") && marks.iter().all(|it| head.contains(it));
        assert!(is_right, "{id}: {head}{}", String::from_utf8_lossy(self.stream.buffer()));
        let mut body = vec![0; *size];
        for piece in body.chunks_mut(64 << 10) {
            sleep(pause);
            self.stream.read_exact(piece).unwrap_or_else(|error| panic!("{id} was cut: {error}"));
        }
        assert!(body == patterned(*size), "{id} got other bytes");
        self.ledger.note(*id, |tally| tally.answered += 1);
        Ok(!head.contains("connection: close"))
    }

    /// Leaves with a reset or with a plain close.
    fn vanish(self, request: &Request, rng: &mut Rng) -> io::Result<()> {
        self.ledger.note(request.id, |tally| tally.abandoned += 1);
        SockRef::from(self.stream.get_ref().tcp()).set_linger(rng.bool().then_some(Duration::ZERO))
    }
}

/// One connection, which behaves in a way that `rng` chooses.
pub(crate) fn visit(target: &Target, ledger: &Ledger, rng: &mut Rng) {
    let (request, way) = (Request::any(ledger, rng), rng.usize(..8));
    let visited =
        Client::connect(target, ledger).and_then(|client| behave(client, &request, way, rng));
    visited.unwrap_or_else(|error| panic!("{} failed in way {way}: {error}", request.id));
}

fn behave(mut client: Client<'_>, request: &Request, way: usize, rng: &mut Rng) -> io::Result<()> {
    let (at_once, moment) = (Duration::ZERO, Duration::from_micros(rng.u64(..3000)));
    let (start, rest) = request.bytes.split_at(rng.usize(1..request.bytes.len()));
    match way {
        // Sends slowly, and then again on the same connection.
        0 => {
            for _ in 0..2 {
                let request = Request::any(client.ledger, rng);
                for piece in request.bytes.chunks(request.bytes.len() / 3) {
                    client.write(piece).map(|()| sleep(moment))?;
                }
                assert!(client.read_answer(&request, at_once)?);
            }
        }
        // Pipelines.
        1 => {
            let requests = [(); 4].map(|()| Request::new(client.ledger, 0, MEDIUM));
            client.write(&requests.each_ref().map(|it| &it.bytes[..]).concat())?;
            requests
                .iter()
                .try_for_each(|request| client.read_answer(request, at_once).map(drop))?;
        }
        // Reads slowly.
        2 => client
            .write(&request.bytes)
            .and_then(|()| client.read_answer(request, moment))
            .map(drop)?,
        // Half-closes, and must get one answer and nothing after it.
        3 | 4 => {
            client
                .write(&request.bytes)
                .map(|()| sleep(if way == 3 { at_once } else { moment }))?;
            client.stream.get_mut().finish_sending()?;
            client.read_answer(request, at_once)?;
            assert_eq!(client.stream.fill_buf()?, b"");
        }
        // Vanishes within its request, within the handler, or within the answer.
        5 => client.write(start).and_then(|()| client.vanish(request, rng))?,
        6 => {
            client.write(start).and_then(|()| client.write(rest)).map(|()| sleep(moment))?;
            client.vanish(request, rng)?;
        }
        _ => {
            client.write(&request.bytes).and_then(|()| client.stream.read_exact(&mut [0; 20]))?;
            client.vanish(request, rng)?;
        }
    }
    Ok(())
}

/// Asks on one connection, without a pause, until the server stops.
pub(crate) fn keep_busy(target: &Target, ledger: &Ledger) {
    let mut client = match Client::connect(target, ledger) {
        Ok(client) => client,
        Err(error) => return assert!(target.is_stopping(), "{error}"),
    };
    loop {
        let request = Request::new(ledger, 0, SMALL);
        match client
            .write(&request.bytes)
            .and_then(|()| client.read_answer(&request, Duration::ZERO))
        {
            Ok(true) => {}
            Ok(false) => return assert!(target.is_stopping()),
            // On a busy machine it may have seemed idle. The audit checks that nothing was carried out.
            Err(error) => {
                assert!(
                    target.is_stopping() && error.kind() != io::ErrorKind::WouldBlock,
                    "{error}"
                );
                return ledger.note(request.id, |tally| tally.turned_away += 1);
            }
        }
    }
}

//! A client that sends what it is told to, when it is told to, in any of the protocols.

use crate::fixtures::{Protocol, TLS, in_service};
use ringfence::Spawner;
use ringfence_net::{Adapter, TcpStream};
use std::io;
use std::net::SocketAddr;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub(crate) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub(crate) const DATA: u8 = 0;
pub(crate) const HEADERS: u8 = 1;
pub(crate) const RST_STREAM: u8 = 3;
pub(crate) const GOAWAY: u8 = 7;

pub(crate) fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let len = (payload.len() as u32).to_be_bytes();
    [&len[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// The kind and the payload of each whole frame.
pub(crate) fn frames(mut bytes: &[u8]) -> Vec<(u8, &[u8])> {
    let mut frames = Vec::new();
    while let Some((head, rest)) = bytes.split_first_chunk::<9>()
        && let len = u32::from_be_bytes([0, head[0], head[1], head[2]])
        && let Some((payload, rest)) = rest.split_at_checked(len as usize)
    {
        frames.push((head[3], payload));
        bytes = rest;
    }
    frames
}

/// Runs `test` for each protocol, in a service scope of its own.
pub(crate) async fn in_every_protocol(test: impl AsyncFn(Protocol, &Spawner)) {
    for protocol in Protocol::ALL {
        println!("over {protocol:?}");
        in_service(async |scope| test(protocol, scope).await).await;
    }
}

pub(crate) trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

pub(crate) struct Raw {
    pub(crate) io: Box<dyn Io>,
    /// All that it has read.
    pub(crate) received: Vec<u8>,
    protocol: Protocol,
    /// The id of its latest HTTP/2 stream.
    stream: u32,
    has_greeted: bool,
}

impl Raw {
    pub(crate) async fn connect(protocol: Protocol, addr: SocketAddr, scope: &Spawner) -> Raw {
        Raw::over(protocol, TcpStream::connect(addr).await.unwrap(), scope).await
    }

    /// It sends nothing but the TLS handshake.
    pub(crate) async fn over(protocol: Protocol, stream: TcpStream, scope: &Spawner) -> Raw {
        stream.set_nodelay(true).unwrap();
        let io: Box<dyn Io> = match protocol {
            Protocol::TlsHttp1 => Box::new(handshake(stream, "http/1.1", scope).await.unwrap()),
            Protocol::TlsHttp2 => Box::new(handshake(stream, "h2", scope).await.unwrap()),
            _ => Box::new(Adapter::new(stream, scope)),
        };
        Raw { io, received: Vec::new(), protocol, stream: 0, has_greeted: false }
    }

    pub(crate) async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.io.write_all(bytes.as_ref()).await.unwrap();
        self.io.flush().await.unwrap();
    }

    /// The bytes of a request's head. If `len` is not zero, a body of that length is to follow.
    pub(crate) fn head(&mut self, method: &str, path: &str, len: usize) -> Vec<u8> {
        if !self.protocol.is_http2() {
            return format!("{method} {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {len}\r\n\r\n")
                .into();
        }
        self.stream = (self.stream + 1) | 1;
        // Literals whose names are in HPACK's static table.
        let fields = [(2, method), (6, "http"), (4, path), (1, "a")];
        let fields =
            fields.map(|(name, value)| [&[name, value.len() as u8], value.as_bytes()].concat());
        let headers = frame(HEADERS, 4 | u8::from(len == 0), self.stream, &fields.concat());
        [self.greeting(), headers].concat()
    }

    /// What opens HTTP/2, if that has yet to be sent. It accepts the server's settings, and grants
    /// a window that never runs out.
    pub(crate) fn greeting(&mut self) -> Vec<u8> {
        if !self.protocol.is_http2() || std::mem::replace(&mut self.has_greeted, true) {
            return Vec::new();
        }
        let settings = frame(4, 0, 0, &[0, 4, 0x40, 0, 0, 0]);
        [PREFACE, &settings, &frame(4, 1, 0, &[]), &frame(8, 0, 0, &[0x40, 0, 0, 0])].concat()
    }

    pub(crate) async fn get(&mut self, path: &str) {
        let head = self.head("GET", path, 0);
        self.send(head).await;
    }

    /// Sends a part of the latest request's body, which is not its last.
    pub(crate) async fn upload(&mut self, part: &[u8]) {
        match self.protocol.is_http2() {
            true => self.send(frame(DATA, 0, self.stream, part)).await,
            false => self.send(part).await,
        }
    }

    /// Reads at most `limit` bytes.
    pub(crate) async fn read(&mut self, limit: usize) -> io::Result<usize> {
        let mut bytes = vec![0; limit];
        let count = self.io.read(&mut bytes).await?;
        self.received.extend(&bytes[..count]);
        Ok(count)
    }

    pub(crate) async fn read_to_end(&mut self) -> io::Result<()> {
        self.io.read_to_end(&mut self.received).await.map(drop)
    }

    pub(crate) async fn read_until(&mut self, text: &str) {
        while !self.text().contains(text) {
            assert!(self.read(4096).await.unwrap() > 0, "{text:?} is not in {:?}", self.text());
        }
    }

    /// What it has read. Of HTTP/2 that is only the bodies.
    pub(crate) fn text(&self) -> String {
        if !self.protocol.is_http2() {
            return String::from_utf8_lossy(&self.received).into();
        }
        let data = frames(&self.received).into_iter().filter(|&(kind, _)| kind == DATA);
        data.map(|(_, payload)| String::from_utf8_lossy(payload)).collect()
    }

    /// The last stream and the error code of its last frame, which must be a `GOAWAY`.
    pub(crate) fn farewell(&self) -> (u8, u8) {
        let (kind, payload) = frames(&self.received).pop().unwrap();
        assert_eq!((kind, &payload[..3]), (GOAWAY, &[0; 3][..]));
        (payload[3], payload[7])
    }
}

pub(crate) async fn handshake(
    stream: TcpStream,
    protocol: &str,
    scope: &Spawner,
) -> io::Result<impl Io + use<>> {
    let mut config = TLS.1.clone();
    config.alpn_protocols = vec![protocol.into()];
    let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config));
    connector.connect("127.0.0.1".try_into().unwrap(), Adapter::new(stream, scope)).await
}

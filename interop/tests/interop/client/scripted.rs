//! A server whose every byte the test chooses.

use crate::fixtures::{Protocol, TLS};
use axum::http::Uri;
use ringfence::Spawner;
use ringfence_net::tls::tokio_rustls::TlsAcceptor;
use ringfence_net::{Adapter, TcpListener};
use ringfence_testkit::ANY_PORT;
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub(super) const DATA: u8 = 0;
pub(super) const HEADERS: u8 = 1;
pub(super) const RST_STREAM: u8 = 3;
pub(super) const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

pub(super) fn is_http2(protocol: Protocol) -> bool {
    matches!(protocol, Protocol::Http2 | Protocol::TlsHttp2)
}

pub(super) fn is_secure(protocol: Protocol) -> bool {
    matches!(protocol, Protocol::TlsHttp1 | Protocol::TlsHttp2)
}

pub(super) struct Scripted {
    listener: TcpListener,
    protocol: Protocol,
    scope: Spawner,
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

/// One of its connections. Dropping it closes it.
pub(super) struct Peer {
    stream: Box<dyn Stream>,
    is_http2: bool,
    /// The HTTP/2 stream of the latest request.
    pub(super) id: u32,
    /// The HTTP/1.1 head of the latest request.
    head: String,
}

impl Scripted {
    pub(super) fn new(protocol: Protocol, scope: &Spawner) -> Scripted {
        Scripted { listener: TcpListener::bind(ANY_PORT).unwrap(), protocol, scope: scope.clone() }
    }

    pub(super) fn uri(&self) -> Uri {
        let scheme = if is_secure(self.protocol) { "https" } else { "http" };
        format!("{scheme}://{}/", self.listener.local_addr().unwrap()).parse().unwrap()
    }

    pub(super) async fn accept(&self) -> Peer {
        let (tcp, _) = self.listener.accept().await.unwrap();
        tcp.set_nodelay(true).unwrap();
        let adapter = Adapter::new(tcp, &self.scope);
        let stream: Box<dyn Stream> = if is_secure(self.protocol) {
            let mut config = TLS.0.clone();
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            Box::new(TlsAcceptor::from(Arc::new(config)).accept(adapter).await.unwrap())
        } else {
            Box::new(adapter)
        };
        let mut peer =
            Peer { stream, is_http2: is_http2(self.protocol), id: 0, head: String::new() };
        if peer.is_http2 {
            peer.stream.read_exact(&mut [0; 24]).await.unwrap();
            peer.write_frame(SETTINGS, 0, 0, &[]).await;
        }
        peer
    }
}

impl Peer {
    pub(super) async fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).await.unwrap();
        self.stream.flush().await.unwrap();
    }

    pub(super) async fn write_frame(&mut self, kind: u8, flags: u8, id: u32, payload: &[u8]) {
        let len = (payload.len() as u32).to_be_bytes();
        self.write(&[&len[1..], &[kind, flags], &id.to_be_bytes(), payload].concat()).await;
    }

    /// Skips to the next frame of this kind, and gives its flags, its stream and its payload.
    /// It answers the pings among those that it skips.
    pub(super) async fn read_frame(&mut self, kind: u8) -> (u8, u32, Vec<u8>) {
        loop {
            let [a, b, c, found] = self.stream.read_u32().await.unwrap().to_be_bytes();
            let flags = self.stream.read_u8().await.unwrap();
            let id = self.stream.read_u32().await.unwrap();
            let mut payload = vec![0; u32::from_be_bytes([0, a, b, c]) as usize];
            self.stream.read_exact(&mut payload).await.unwrap();
            if found == kind {
                return (flags, id, payload);
            }
            if found == PING && flags & ACK == 0 {
                self.write_frame(PING, ACK, 0, &payload).await;
            }
        }
    }

    /// Reads a request's head, and tells whether a body follows.
    pub(super) async fn read_head(&mut self) -> bool {
        if self.is_http2 {
            let (flags, id, _) = self.read_frame(HEADERS).await;
            self.id = id;
            return flags & END_STREAM == 0;
        }
        self.head.clear();
        while !self.head.ends_with("\r\n\r\n") {
            self.head.push(self.stream.read_u8().await.unwrap().into());
        }
        self.head.contains("content-length") || self.head.contains("chunked")
    }

    /// Reads a whole request, and gives its body. In HTTP/1.1 that must have a length.
    pub(super) async fn read_request(&mut self) -> Vec<u8> {
        let (mut has_more, mut body) = (self.read_head().await, Vec::new());
        if has_more && !self.is_http2 {
            let length = self.head.lines().find_map(|line| line.strip_prefix("content-length: "));
            body.resize(length.unwrap().parse().unwrap(), 0);
            self.stream.read_exact(&mut body).await.unwrap();
            return body;
        }
        while has_more {
            let (flags, _, data) = self.read_frame(DATA).await;
            has_more = flags & END_STREAM == 0;
            // Window for the connection and for the stream.
            for id in [0, self.id].into_iter().filter(|_| has_more && !data.is_empty()) {
                self.write_frame(WINDOW_UPDATE, 0, id, &(data.len() as u32).to_be_bytes()).await;
            }
            body.extend(data);
        }
        body
    }

    /// Answers the latest request, with no body.
    pub(super) async fn answer(&mut self, status: u16) {
        if self.is_http2 {
            self.write_status(status, END_STREAM).await;
        } else {
            self.write(format!("HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n").as_bytes())
                .await;
        }
    }

    pub(super) async fn write_status(&mut self, status: u16, flags: u8) {
        // In HPACK: the name `:status`, and a value of three bytes.
        let block = format!("\x08\x03{status}");
        self.write_frame(HEADERS, END_HEADERS | flags, self.id, block.as_bytes()).await;
    }

    /// Lets the client send a gibibyte, so that only the socket holds it back.
    pub(super) async fn grant_all_window(&mut self) {
        self.write_frame(SETTINGS, 0, 0, &[0, 4, 0x40, 0, 0, 0]).await;
        self.write_frame(WINDOW_UPDATE, 0, 0, &[0x40, 0, 0, 0]).await;
    }

    pub(super) async fn reset_stream(&mut self, code: u32) {
        self.write_frame(RST_STREAM, 0, self.id, &code.to_be_bytes()).await;
    }

    pub(super) async fn go_away(&mut self, last_processed: u32, code: u32) {
        let payload = [last_processed, code].map(u32::to_be_bytes).concat();
        self.write_frame(GOAWAY, 0, 0, &payload).await;
    }

    /// Whether the client sends more, or else closes the connection.
    pub(super) async fn has_more(&mut self) -> bool {
        self.stream.read_u8().await.is_ok()
    }

    /// Waits for the client to close the connection.
    pub(super) async fn closed(mut self) {
        let _ = self.stream.read_to_end(&mut Vec::new()).await;
    }
}

//! One connection, from its handshake to its close.

use super::{HttpServer, HttpService, MAX_HEAD, http2, request};
use crate::Adapter;
use crate::http::dormant::Dormant;
use crate::http::linger::until_delivered;
use crate::http::transport::{Stream, Transport};
use crate::http::{Executor, for_hyper, unless};
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use ringfence::io::{Socket, progress_timeout};
use ringfence::sync::oneshot;
use ringfence::time::timeout;
use ringfence::{Failure, Spawner, scope};
use std::io;
use std::ops::ControlFlow;
use std::pin::pin;

impl HttpServer {
    /// Serves one connection of any kind, for an accept loop of your own. When `stopping` ends, the
    /// requests in progress are finished and no more are taken.
    ///
    /// It returns when the connection has closed, which after an upgrade is when its new owner
    /// drops it. It closes once the client has all its responses, or after a `send_timeout`.
    ///
    /// # Errors
    /// If the connection broke, or the client broke the protocol or ran into a timeout. What goes
    /// wrong with one request is answered with a status, and is no error here.
    ///
    /// # Cancellation
    /// Its requests are cancelled, and it is closed.
    pub async fn serve_connection(
        &self,
        stream: impl Into<Socket>,
        service: impl HttpService,
        stopping: impl Future,
    ) -> io::Result<()> {
        let socket = stream.into();
        let connection = scope("http").supervise(log_panic, async |s| {
            let (open, closed) = oneshot();
            let (spawner, stopping) = (s.spawner(), pin!(stopping));
            let mut stopping = Dormant::new(stopping);
            let peer = self.peer_addr.then(|| socket.peer_addr().ok()?.as_ip()).flatten();
            let opening = timeout(self.header_timeout, self.open(socket, &spawner));
            let opened = unless(Box::pin(opening).as_mut(), &mut stopping).await;
            let Some((stream, is_http2)) = opened.transpose()? else { return Ok(Ok(())) };

            let (transport, limit) = (Transport::new(stream, Some(open)), self.timeout);
            let service = service_fn(move |mut request: Request<Incoming>| {
                peer.into_iter().for_each(|peer| _ = request.extensions_mut().insert(peer));
                // hyper keeps room for this in each connection, where it leaves the CPU's cache. A
                // box reuses the memory of the request that has just ended.
                Box::pin(request::handle(service.clone(), request, limit))
            });
            let ended = if is_http2 {
                // Boxed, so that an HTTP/1.1 connection has no room for it.
                Box::pin(http2::serve(self, spawner, transport, service, stopping)).await
            } else {
                let mut hyper = pin!(
                    http1::Builder::new()
                        // The buffer's limit alone would pass a longer head that one read completes.
                        .max_header_size(MAX_HEAD as usize)
                        .max_buf_size(MAX_HEAD as usize)
                        .timer(Executor::new(&spawner))
                        .header_read_timeout(for_hyper(self.header_timeout))
                        .serve_connection(transport, service)
                        .with_upgrades()
                );
                let ended = match unless(hyper.as_mut(), stopping).await {
                    Some(ended) => ended,
                    None => {
                        hyper.as_mut().graceful_shutdown();
                        hyper.await
                    }
                };
                ended.map_err(io::Error::other)
            };
            if let Some(socket) = closed.recv().await? {
                let backlog = || socket.send_backlog().unwrap_or(0) as u64;
                let delivered = until_delivered(&socket, s.pool());
                let delivered = progress_timeout(self.send_timeout, backlog, delivered);
                return Ok(ended.and(Box::pin(delivered).await));
            }
            // Not a failure of the scope, which would cancel what is still going out.
            Ok(ended)
        });
        connection.await?
    }

    /// The stream, and whether it speaks HTTP/2.
    async fn open(&self, socket: Socket, scope: &Spawner) -> io::Result<(Stream, bool)> {
        let adapt = |socket: Socket| {
            let adapter = Adapter::new(socket, scope).without_flush();
            adapter.send_timeout(self.send_timeout).linger(self.send_timeout)
        };
        #[cfg(feature = "tls")]
        if let Some(config) = self.tls.clone() {
            let tls = tokio_rustls::TlsAcceptor::from(config).accept(adapt(socket)).await?;
            let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            return Ok((Stream::Tls(Box::new(tls.into())), is_http2));
        }
        // hyper-util's own detection fails if HTTP/2's preface arrives in pieces.
        let start = socket.read_exact(scope.pool(), 4).await?;
        socket.unread(&start);
        Ok((Stream::Plain(adapt(socket)), *start == *b"PRI "))
    }
}

/// A panic costs only its own HTTP/2 stream or job.
pub(super) fn log_panic(failure: Failure<io::Error>) -> ControlFlow<Failure<io::Error>> {
    log::error!(target: "ringfence", "{:?}", failure.to_string());
    ControlFlow::Continue(())
}

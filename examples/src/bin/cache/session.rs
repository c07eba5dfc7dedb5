//! One client's connection.

use crate::backlog::{Backlog, OVERFLOW};
use crate::batch::{Batch, Spares};
use crate::protocol::{Reply, Version};
use crate::shards::Router;
use ringfence::buf::{Buf, Pool};
use ringfence::io::progress_timeout;
use ringfence_net::{Connection, TcpStream};
use std::future::poll_fn;
use std::net::Shutdown;
use std::ops::ControlFlow;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;
use std::{io, mem};

/// How long a client gets to see that its connection is closing.
const LINGER: Duration = Duration::from_millis(250);

/// What the connections of one core share.
pub(crate) struct Service {
    pub(crate) router: Router,
    pub(crate) spares: Spares,
    pub(crate) idle: Duration,
}

struct Session<'c> {
    service: &'c Service,
    stream: &'c TcpStream,
    pool: Pool<'c>,
    version: Version,
    backlog: Backlog,
}

impl Service {
    pub(crate) async fn serve(
        &self,
        stream: TcpStream,
        connection: Connection<'_>,
    ) -> io::Result<()> {
        let (pool, progress) = (connection.pool(), stream.as_ref().progress());
        let (version, backlog) = (Version::Resp2, Backlog::default());
        let mut session = Session { service: self, stream: &stream, pool, version, backlog };
        progress_timeout(self.idle, || progress.total(), session.run(&connection)).await?;

        // Closing with input unread is a reset, which would discard replies that are still on their way.
        stream.shutdown(Shutdown::Write).await?;
        let patience = if session.backlog.has_overflowed() { self.idle } else { LINGER };
        progress_timeout(patience, || progress.total(), async {
            while stream.recv(pool).await?.is_some() {}
            Ok(())
        })
        .await
    }
}

impl<'c> Session<'c> {
    async fn run(&mut self, connection: &Connection<'_>) -> io::Result<()> {
        let Service { router, spares, .. } = self.service;
        // The start of a request whose end has yet to arrive.
        let (mut begun, mut in_transaction) = (Vec::new(), false);
        loop {
            let received = match self.backlog.pop() {
                Some(chunk) => Some(chunk.into()),
                // A request that has begun to arrive is finished, even while the server stops.
                None if !begun.is_empty() => self.stream.recv(self.pool).await?,
                None => connection
                    .unless_stopping(self.stream.recv(self.pool))
                    .await
                    .unwrap_or(Ok(None))?,
            };
            let Some(buf): Option<Buf<'_>> = received else { return Ok(()) };
            let input: &[u8] = if begun.is_empty() {
                &buf
            } else {
                begun.extend_from_slice(&buf);
                &begun
            };

            let mut batch = spares.take(router);
            let next = batch.take_requests(router, input, &mut in_transaction);
            match next {
                ControlFlow::Continue(0) if !begun.is_empty() => {}
                // A new vector, so that an idle connection keeps no room from a large request.
                ControlFlow::Continue(taken) => begun = input[taken..].to_vec(),
                ControlFlow::Break(()) => {}
            }
            drop(buf);
            self.answer(batch).await?;

            if self.backlog.has_overflowed() {
                let mut error = Vec::new();
                Reply::Malformed(OVERFLOW).write_to(self.version, &mut error);
                return self.send(error.into()).await;
            }
            if next.is_break() {
                return Ok(());
            }
        }
    }

    async fn answer(&mut self, mut batch: Batch) -> io::Result<()> {
        loop {
            batch.write_replies(&self.service.router, &mut self.version).await?;
            let output = self.take_output(&mut batch.output).await?;
            if batch.is_answered() {
                self.service.spares.give(batch);
                return self.send(output).await;
            }
            self.send(output).await?;
        }
    }

    /// A short output is copied to one of the pool's buffers, so that nothing is allocated.
    async fn take_output(&self, output: &mut Vec<u8>) -> io::Result<Buf<'c>> {
        if output.len() > self.pool.buffer_size() {
            return Ok(mem::take(output).into());
        }
        let mut buf = self.pool.alloc().await?;
        output.drain(..buf.append(output));
        Ok(buf)
    }

    /// Sends, and reads ahead if that takes long. The reading is then dropped, which loses nothing.
    async fn send(&mut self, output: Buf<'c>) -> io::Result<()> {
        let mut sending = pin!(self.stream.send_all(output));
        let mut reading = pin!(Some(self.backlog.fill(self.stream, self.pool)));
        poll_fn(|cx| {
            let sent = sending.as_mut().poll(cx);
            if sent.is_pending()
                && let Some(Poll::Ready(read)) = reading.as_mut().as_pin_mut().map(|it| it.poll(cx))
            {
                reading.set(None);
                read?;
            }
            sent
        })
        .await
    }
}

//! One client's connection.

use crate::backlog::{Backlog, OVERFLOW};
use crate::command::{Command, greeting};
use crate::protocol::{self, NoRequest, Reply, Version};
use crate::shards::{Batch, Router, Ticket};
use ringfence::buf::Pool;
use ringfence::io::progress_timeout;
use ringfence::scope;
use ringfence_net::{Connection, TcpStream};
use std::net::Shutdown;
use std::ops::ControlFlow;
use std::time::Duration;
use std::{io, mem};

/// Replies are gathered up to this size before they are sent.
const SEND_AT: usize = 64 << 10;
/// How long a client gets to see that its connection is closing.
const LINGER: Duration = Duration::from_millis(250);

const NO_TRANSACTIONS: &str = "ERR there are no transactions; use a pipeline without MULTI";

/// Where a request's reply comes from.
enum Source {
    Ready(Reply),
    Hello(Option<Version>),
    Shard(Ticket),
    Sum(Vec<Ticket>),
}

struct Session<'c> {
    stream: TcpStream,
    pool: Pool<'c>,
    idle: Duration,
    version: Version,
    backlog: Backlog,
}

pub(crate) async fn serve(
    stream: TcpStream,
    connection: Connection<'_>,
    router: &Router,
    idle: Duration,
) -> io::Result<()> {
    let (pool, progress) = (connection.pool(), stream.as_ref().progress());
    let (version, backlog) = (Version::Resp2, Backlog::default());
    let mut session = Session { stream, pool, idle, version, backlog };
    let (mut input, mut in_transaction) = (Vec::new(), false);
    loop {
        if let Some(chunk) = session.backlog.pop() {
            input.extend_from_slice(&chunk);
        } else {
            let receive = progress_timeout(idle, || progress.total(), session.stream.recv(pool));
            // A request that has begun to arrive is finished, even while the server stops.
            let received = if input.is_empty() {
                connection.unless_stopping(receive).await.unwrap_or(Ok(None))?
            } else {
                receive.await?
            };
            let Some(buf) = received else { break };
            input.extend_from_slice(&buf);
        }

        let (mut batch, mut sources) = (Batch::new(router), Vec::new());
        let next = take_requests(&input, &mut in_transaction, &mut batch, &mut sources);
        session.send_replies(batch, sources).await?;
        if session.backlog.has_overflowed() {
            let error = Source::Ready(Reply::Malformed(OVERFLOW));
            session.send_replies(Batch::new(router), vec![error]).await?;
            break;
        }
        match next {
            ControlFlow::Continue(0) => {}
            // A new vector, so that an idle connection keeps no room from a large request.
            ControlFlow::Continue(taken) => input = input[taken..].to_vec(),
            ControlFlow::Break(()) => break,
        }
    }
    // Closing with input unread is a reset, which would discard replies that are still on their way.
    session.stream.shutdown(Shutdown::Write).await?;
    let patience = if session.backlog.has_overflowed() { idle } else { LINGER };
    progress_timeout(patience, || progress.total(), async {
        while session.stream.recv(pool).await?.is_some() {}
        Ok(())
    })
    .await
}

/// Takes every whole request, and says how many bytes that was, unless one ends the connection.
fn take_requests(
    input: &[u8],
    in_transaction: &mut bool,
    batch: &mut Batch<'_>,
    sources: &mut Vec<Source>,
) -> ControlFlow<(), usize> {
    let mut rest = input;
    loop {
        let command = match protocol::parse(rest) {
            Ok((words, after)) => {
                rest = after;
                let Some((name, arguments)) = words.split_first() else { continue };
                Command::new(name, arguments)
            }
            Err(NoRequest::Incomplete) => return ControlFlow::Continue(input.len() - rest.len()),
            Err(NoRequest::Malformed(why)) => Command::Last(Reply::Malformed(why)),
        };
        sources.push(match command {
            Command::Last(reply) => {
                sources.push(Source::Ready(reply));
                return ControlFlow::Break(());
            }
            Command::EndTransaction => {
                *in_transaction = false;
                Source::Ready(Reply::Error("EXECABORT there are no transactions"))
            }
            Command::BeginTransaction => {
                *in_transaction = true;
                Source::Ready(Reply::Error(NO_TRANSACTIONS))
            }
            _ if *in_transaction => Source::Ready(Reply::Error(NO_TRANSACTIONS)),
            Command::Answer(reply) => Source::Ready(reply),
            Command::Hello(version) => Source::Hello(version),
            Command::One(operation) => Source::Shard(batch.add(operation)),
            Command::Sum(all) => Source::Sum(all.into_iter().map(|each| batch.add(each)).collect()),
        });
    }
}

impl Session<'_> {
    async fn send_replies(&mut self, mut batch: Batch<'_>, sources: Vec<Source>) -> io::Result<()> {
        let mut output = Vec::new();
        let mut sources = sources.into_iter().peekable();
        while let Some(source) = sources.next() {
            let reply = match source {
                Source::Ready(reply) => reply,
                Source::Hello(version) => {
                    self.version = version.unwrap_or(self.version);
                    greeting(self.version)
                }
                Source::Shard(ticket) => batch.redeem(ticket).await?,
                Source::Sum(tickets) => {
                    let mut sum = 0;
                    for ticket in tickets {
                        if let Reply::Count(count) = batch.redeem(ticket).await? {
                            sum += count;
                        }
                    }
                    Reply::Count(sum)
                }
            };
            reply.write_to(self.version, &mut output)?;
            if output.len() >= SEND_AT || sources.peek().is_none() {
                self.send(mem::take(&mut output)).await?;
            }
        }
        Ok(())
    }

    async fn send(&mut self, output: Vec<u8>) -> io::Result<()> {
        let Session { stream, pool, idle, backlog, .. } = self;
        let progress = stream.as_ref().progress();
        let sending = scope("reply").fail_fast(async |s| {
            s.spawn_background("backlog", backlog.fill(stream, *pool));
            progress_timeout(*idle, || progress.total(), stream.send_all(output)).await
        });
        Ok(sending.await?)
    }
}

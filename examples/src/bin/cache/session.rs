//! One client's connection.

use crate::command::Command;
use crate::protocol::{self, NoRequest, Reply};
use crate::shards::{Batch, Router, Ticket};
use ringfence::time::timeout;
use ringfence_net::{Connection, TcpStream};
use std::net::Shutdown;
use std::ops::ControlFlow;
use std::time::Duration;
use std::{io, mem};

/// Replies are gathered up to this size before they are sent.
const SEND_AT: usize = 64 << 10;
/// How long a client gets to see that its connection is closing.
const LINGER: Duration = Duration::from_millis(250);

/// Where a request's reply comes from.
enum Source {
    Ready(Reply),
    Shard(Ticket),
    Sum(Vec<Ticket>),
}

pub(crate) async fn serve(
    stream: TcpStream,
    connection: Connection<'_>,
    router: &Router,
    idle: Duration,
) -> io::Result<()> {
    let pool = connection.pool();
    let mut input = Vec::new();
    loop {
        let receive = timeout(idle, stream.recv(pool));
        // A request that has begun to arrive is finished, even while the server stops.
        let received = if input.is_empty() {
            connection.unless_stopping(receive).await.unwrap_or(Ok(None))?
        } else {
            receive.await?
        };
        let Some(buf) = received else { break };
        input.extend_from_slice(&buf);
        drop(buf);

        let (mut batch, mut sources) = (Batch::new(router), Vec::new());
        let next = take_requests(&input, &mut batch, &mut sources);
        send_replies(&stream, batch, sources, idle).await?;
        match next {
            ControlFlow::Continue(0) => {}
            // A new vector, so that an idle connection keeps no room from a large request.
            ControlFlow::Continue(taken) => input = input[taken..].to_vec(),
            ControlFlow::Break(()) => break,
        }
    }
    // Closing with input unread is a reset, which would discard replies that are still on their way.
    stream.shutdown(Shutdown::Write).await?;
    timeout(LINGER, async {
        while stream.recv(pool).await?.is_some() {}
        Ok(())
    })
    .await
}

/// Takes every whole request, and says how many bytes that was, unless one ends the connection.
fn take_requests(
    input: &[u8],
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
            Command::Answer(reply) => Source::Ready(reply),
            Command::One(operation) => Source::Shard(batch.add(operation)),
            Command::Sum(all) => Source::Sum(all.into_iter().map(|each| batch.add(each)).collect()),
            Command::Last(reply) => {
                sources.push(Source::Ready(reply));
                return ControlFlow::Break(());
            }
        });
    }
}

async fn send_replies(
    stream: &TcpStream,
    mut batch: Batch<'_>,
    sources: Vec<Source>,
    idle: Duration,
) -> io::Result<()> {
    let mut output = Vec::new();
    let mut sources = sources.into_iter().peekable();
    while let Some(source) = sources.next() {
        let reply = match source {
            Source::Ready(reply) => reply,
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
        reply.write_to(&mut output)?;
        if output.len() >= SEND_AT || sources.peek().is_none() {
            timeout(idle, stream.send_all(mem::take(&mut output))).await?;
        }
    }
    Ok(())
}

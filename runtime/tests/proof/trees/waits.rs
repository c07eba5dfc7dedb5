//! The runtime's waits, each checked against what is known of its scope.

use super::failures::Stop;
use super::plan::{Source, Wait};
use super::shadow::{Belief, Line, OnDrop};
use super::steps::Place;
use super::wire::{Fate, Wire};
use super::world::{check, line};
use ringfence::Cancelled;
use ringfence::buf::Buf;
use ringfence::observe::stats;
use ringfence::task::yield_now;
use ringfence::time::{now, sleep};
use ringfence_net::TcpStream;
use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::pin;

impl<'s, 'env> Place<'s, 'env> {
    /// Lists a wait as in progress until the guard is dropped.
    pub(super) fn announce(&self, wait: Option<Wait>) -> (u32, impl Sized + use<'env>) {
        let (world, id) = (self.world, self.world.next_id());
        world.waiters.borrow_mut().insert(id, (wait, self.frame.clone()));
        (id, OnDrop(move || drop(world.waiters.borrow_mut().remove(&id))))
    }

    pub(super) async fn wait(&self, wait: Wait) -> Result<(), Stop> {
        match wait {
            Wait::Hold(time) => {
                let _buf =
                    self.checked(wait, async { Ok(self.scope.pool().alloc().await?) }).await?;
                let _counted = self.count_buffer();
                Box::pin(self.wait(Wait::Sleep(time))).await
            }
            Wait::Lock(time) => {
                let _permit =
                    self.checked(wait, async { Ok(self.world.permit.acquire().await?) }).await?;
                Box::pin(self.wait(Wait::Sleep(time))).await
            }
            Wait::Send { wire, len, from } => {
                self.send(wait, &self.world.wires[wire], len, from).await
            }
            _ => self.checked(wait, self.perform(wait)).await,
        }
    }

    async fn perform(&self, wait: Wait) -> io::Result<()> {
        let (world, pool) = (self.world, self.scope.pool());
        match wait {
            Wait::Sleep(time) => {
                let start = now();
                sleep(time).await?;
                check!(world, now() - start >= time, "G9: a sleep ended early");
            }
            Wait::Yield => yield_now().await?,
            Wait::Recv { wire, put_back } => {
                let wire = &world.wires[wire];
                let buf = wire.receiver.recv(pool).await?.ok_or(io::ErrorKind::UnexpectedEof)?;
                let _counted = self.count_buffer();
                let (kept, rest) = buf.split_at(if put_back { buf.len() / 2 } else { buf.len() });
                wire.received.borrow_mut().extend(kept);
                wire.receiver.unread(rest);
            }
            Wait::ReadExact { wire, len } => {
                let buf = world.wires[wire].receiver.read_exact(pool, len).await?;
                let _counted = self.count_buffer();
                check!(world, buf.len() == len, "`read_exact` gave {} of {len}", buf.len());
                world.wires[wire].received.borrow_mut().extend(&*buf);
            }
            Wait::Accept => {
                let connection = world.listener.accept().await?;
                world.accepted.borrow_mut().push(connection);
            }
            Wait::Connect => {
                let stream = TcpStream::connect(world.listener.local_addr()?).await?;
                let address = stream.local_addr()?;
                world.clients.borrow_mut().push((stream, address));
            }
            Wait::Hold(_) | Wait::Lock(_) | Wait::Send { .. } => unreachable!(),
        }
        Ok(())
    }

    async fn send(&self, wait: Wait, wire: &Wire, len: usize, from: Source) -> Result<(), Stop> {
        let pool = self.scope.pool();
        let alloc = async { Ok(pool.alloc().await?) };
        let pooled = match from {
            Source::Pool => Some(self.checked(Wait::Hold(Default::default()), alloc).await?),
            _ => None,
        };
        let len = pooled.as_ref().map_or(len, |buf| len.min(buf.room()));
        let Some((number, bytes)) = wire.next_message(len) else { return Ok(()) };
        let send = async {
            let result = match (pooled, from) {
                (Some(mut buf), _) => {
                    assert_eq!(buf.append(&bytes), len);
                    wire.sender.send_all(buf).await
                }
                (_, Source::Parts) => {
                    let parts = bytes.chunks(7).map(|part| Buf::from(part.to_vec()));
                    wire.sender.send_vectored(parts).await
                }
                _ => wire.sender.send_all(bytes).await,
            };
            wire.messages.borrow_mut()[number].1 =
                if result.is_ok() { Fate::Sent } else { Fate::Failed };
            match result {
                Err(error) if error.to_string().contains("take_unsent") => {
                    wire.rests.borrow_mut().push(wire.sender.take_unsent().unwrap());
                    Ok(())
                }
                result => result,
            }
        };
        self.checked(wait, send).await
    }

    /// Counts a buffer against every limit around it, until the guard is dropped.
    fn count_buffer(&self) -> impl Sized {
        for frame in self.frame.ancestry() {
            frame.buffers.update(|count| count + 1);
            check!(self.world, frame.buffers.get() <= frame.buffer_limit.get(), "a pool is over");
        }
        OnDrop(|| self.frame.ancestry().for_each(|frame| frame.buffers.update(|count| count - 1)))
    }

    async fn checked<T>(
        &self,
        wait: Wait,
        future: impl Future<Output = io::Result<T>>,
    ) -> Result<T, Stop> {
        let (world, frame) = (self.world, &self.frame);
        let (id, _waiting) = self.announce(Some(wait));
        let (line, ended) = (line(wait, id), Cell::new(false));
        let _leave = OnDrop(|| match line {
            // A receive may stay armed for as long as its pool is open.
            Some(line @ Line::In(_)) if ended.get() => {
                world.leftovers.leave(line, &self.ledger.frame)
            }
            Some(line) if !ended.get() => world.leftovers.leave(line, frame),
            _ => {}
        });

        let refused = frame.cancellation() == Belief::Yes;
        let mut future = pin!(future);
        let result = poll_fn(|cx| {
            let before = refused.then(|| stats().operations_started);
            let polled = future.as_mut().poll(cx);
            let started = before.is_some_and(|before| stats().operations_started > before);
            check!(world, !started, "G3: {wait:?} started an operation in a cancelled scope");
            polled
        })
        .await;
        ended.set(true);

        let cancelled = result.as_ref().err().and_then(Cancelled::from_io);
        check!(world, !refused || cancelled.is_some(), "G3: {wait:?} was not refused");
        match (&result, cancelled) {
            (Ok(_), _) => world.log(id, "done"),
            (Err(_), Some(cancelled)) => {
                world.log(id, "cancelled");
                check!(world, frame.cancellation() > Belief::No, "G9: for no reason, {cancelled}");
                frame.note_cut();
            }
            (Err(error), None) => {
                world.log(id, "broken");
                check!(world, world.may_be_reset, "{wait:?} failed: {error}");
            }
        }
        result.map_err(|_| "a wait failed".into())
    }
}

//! The requests that have arrived together, from their parsing to their replies.

use crate::command::{Command, greeting};
use crate::lane::Lane;
use crate::protocol::{self, NoRequest, Reply, Version, Words};
use crate::shards::Router;
use crate::store::Action;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::ops::ControlFlow;

/// Replies are gathered up to this size before they are sent.
const SEND_AT: usize = 64 << 10;

/// How many used batches a core keeps, and the most room that one of them may have.
const SPARES: usize = 128;
const SPARE_ROOM: usize = 32 << 10;

const NO_TRANSACTIONS: &str = "ERR there are no transactions; use a pipeline without MULTI";

/// Where a request's reply comes from.
enum Source {
    Ready(Reply<'static>),
    Hello(Option<Version>),
    /// The next reply in this lane.
    Lane(usize),
    /// The next reply in this lane is a count, to add to the sum.
    Term(usize),
    Sum,
}

pub(crate) struct Batch {
    sources: VecDeque<Source>,
    lanes: Vec<Lane>,
    pub(crate) output: Vec<u8>,
}

impl Batch {
    /// Takes every whole request, and says how many bytes that was, unless one ends the connection.
    pub(crate) fn take_requests(
        &mut self,
        router: &Router,
        input: &[u8],
        in_transaction: &mut bool,
    ) -> ControlFlow<(), usize> {
        let (mut rest, mut words) = (input, Words::new());
        while !rest.is_empty() {
            let command = match protocol::parse(rest, &mut words) {
                Ok(after) => {
                    rest = after;
                    let Some((name, arguments)) = words.split_first() else { continue };
                    Command::new(name, arguments)
                }
                Err(NoRequest::Incomplete) => break,
                Err(NoRequest::Malformed(why)) => Command::Last(Reply::Malformed(why)),
            };
            let source = match command {
                Command::Last(reply) => {
                    self.sources.push_back(Source::Ready(reply));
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
                Command::One { key, action, value } => {
                    Source::Lane(router.add(&mut self.lanes, action, key, value))
                }
                Command::Delete(keys) => {
                    let add = |key: &&[u8]| router.add(&mut self.lanes, Action::Delete, key, &[]);
                    self.sources.extend(keys.iter().map(add).map(Source::Term));
                    Source::Sum
                }
            };
            self.sources.push_back(source);
        }
        ControlFlow::Continue(input.len() - rest.len())
    }

    /// Fills `output` with the next replies, in the order of the requests.
    pub(crate) async fn write_replies(
        &mut self,
        router: &Router,
        version: &mut Version,
    ) -> io::Result<()> {
        let mut sum = 0;
        while self.output.len() < SEND_AT
            && let Some(source) = self.sources.pop_front()
        {
            if let Source::Lane(lane) | Source::Term(lane) = source
                && self.lanes[lane].needs_work()
            {
                router.visit_shards(&mut self.lanes).await?;
            }
            let reply = match source {
                Source::Ready(reply) => reply,
                Source::Hello(asked) => {
                    *version = asked.unwrap_or(*version);
                    greeting(*version)
                }
                Source::Lane(lane) => self.lanes[lane].next_reply(),
                Source::Term(lane) => {
                    if let Reply::Count(count) = self.lanes[lane].next_reply() {
                        sum += count;
                    }
                    continue;
                }
                Source::Sum => Reply::Count(std::mem::take(&mut sum)),
            };
            reply.write_to(*version, &mut self.output);
        }
        Ok(())
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.sources.is_empty()
    }
}

/// A core's used batches. Its connections share them, so that an idle one holds none.
#[derive(Default)]
pub(crate) struct Spares(RefCell<Vec<Batch>>);

impl Spares {
    pub(crate) fn take(&self, router: &Router) -> Batch {
        let new = || Batch { sources: VecDeque::new(), lanes: router.lanes(), output: Vec::new() };
        self.0.borrow_mut().pop().unwrap_or_else(new)
    }

    /// Takes back one that is answered, and whose output has been taken.
    pub(crate) fn give(&self, batch: Batch) {
        let own = batch.sources.capacity() * size_of::<Source>() + batch.output.capacity();
        let room = own + batch.lanes.iter().map(Lane::room).sum::<usize>();
        let mut spares = self.0.borrow_mut();
        if room <= SPARE_ROOM && spares.len() < SPARES {
            spares.push(batch);
        }
    }
}

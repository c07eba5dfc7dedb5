//! Taking operations to the cores that own their keys, in batches.

use crate::protocol::Reply;
use crate::store::{Operation, Store};
use ringfence::remote::{self, OneshotSender, Receiver, Sender};
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::{io, mem};

/// How many lanes may queue for a shard before connections wait.
const QUEUE: usize = 1024;
/// A shard sends a lane back once its values come to this, so that a client which asks for much and
/// reads nothing holds little.
const LANE_BYTES: usize = 64 << 10;

/// One connection's work for one shard. It travels there and back.
#[derive(Default)]
struct Lane {
    operations: VecDeque<Operation>,
    replies: VecDeque<Reply>,
}

type Visit = (Lane, OneshotSender<Lane>);

/// The only task that touches one core's store.
pub(crate) struct Shard {
    store: Store,
    visits: Receiver<Visit>,
}

impl Shard {
    /// A shard and a router for each of `count` cores, with `room` bytes between them.
    pub(crate) fn all(count: usize, room: u64) -> Vec<(Shard, Router)> {
        let (senders, receivers): (Vec<_>, Vec<_>) =
            (0..count).map(|_| remote::channel(QUEUE)).unzip();
        let router = Router { shards: senders.into(), hasher: RandomState::new() };
        let shard = |visits| Shard { store: Store::new(room / count as u64), visits };
        receivers.into_iter().map(|visits| (shard(visits), router.clone())).collect()
    }

    /// Serves until every router is gone.
    pub(crate) async fn serve(mut self) -> io::Result<()> {
        let mut visits = Vec::new();
        while self.visits.recv_all(&mut visits).await? > 0 {
            for (mut lane, back) in visits.drain(..) {
                self.work(&mut lane);
                // The connection may have been cancelled.
                let _ = back.send(lane);
            }
        }
        Ok(())
    }

    fn work(&mut self, lane: &mut Lane) {
        let mut bytes = 0;
        while bytes < LANE_BYTES
            && let Some(operation) = lane.operations.pop_front()
        {
            let reply = self.store.apply(operation);
            if let Reply::Value(value) = &reply {
                bytes += value.len();
            }
            lane.replies.push_back(reply);
        }
    }
}

/// The way to every shard.
#[derive(Clone)]
pub(crate) struct Router {
    shards: Arc<[Sender<Visit>]>,
    hasher: RandomState,
}

/// The operations of one pipeline. Each shard applies its part in order.
pub(crate) struct Batch<'r> {
    router: &'r Router,
    lanes: Vec<Lane>,
}

/// Stands for the reply to one operation. Tickets are redeemed in the order of their issue.
pub(crate) struct Ticket(usize);

impl<'r> Batch<'r> {
    pub(crate) fn new(router: &'r Router) -> Batch<'r> {
        Batch { router, lanes: router.shards.iter().map(|_| Lane::default()).collect() }
    }

    pub(crate) fn add(&mut self, operation: Operation) -> Ticket {
        let shard = self.router.hasher.hash_one(&operation.key) as usize % self.lanes.len();
        self.lanes[shard].operations.push_back(operation);
        Ticket(shard)
    }

    pub(crate) async fn redeem(&mut self, Ticket(shard): Ticket) -> io::Result<Reply> {
        loop {
            match self.lanes[shard].replies.pop_front() {
                Some(reply) => return Ok(reply),
                None => self.visit_shards().await?,
            }
        }
    }

    /// Sends off every lane that has run out of replies, so that the shards work side by side.
    async fn visit_shards(&mut self) -> io::Result<()> {
        let mut away = Vec::new();
        for (lane, shard) in self.lanes.iter_mut().zip(&*self.router.shards) {
            if lane.replies.is_empty() && !lane.operations.is_empty() {
                let (back, returned) = remote::oneshot();
                shard.send((mem::take(lane), back)).await?;
                away.push((lane, returned));
            }
        }
        for (lane, mut returned) in away {
            *lane =
                returned.recv().await?.ok_or_else(|| io::Error::other("a shard has stopped"))?;
        }
        Ok(())
    }
}

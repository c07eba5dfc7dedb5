//! Taking operations to the cores that own their keys, in batches.

use crate::lane::Lane;
use crate::store::{Action, Operation, Store};
use ringfence::remote::{self, OneshotSender, Receiver, Sender};
use smallvec::SmallVec;
use std::cell::RefCell;
use std::hash::{BuildHasher, Hasher, RandomState};
use std::rc::Rc;
use std::sync::Arc;
use std::{io, mem};

/// How many lanes may queue for a shard before connections wait.
const QUEUE: usize = 1024;

type Visit = (Lane, OneshotSender<Lane>);

/// One core's store. Connections of that core use it directly, and those of others send it lanes.
pub(crate) struct Shard {
    number: usize,
    store: RefCell<Store>,
    visits: Receiver<Visit>,
}

impl Shard {
    /// A shard and the routes for each of `count` cores, with `room` bytes between them.
    pub(crate) fn all(count: usize, room: u64) -> Vec<(Shard, Routes)> {
        let (senders, receivers): (Vec<_>, Vec<_>) =
            (0..count).map(|_| remote::channel(QUEUE)).unzip();
        let routes = Routes { shards: senders.into(), hasher: RandomState::new() };
        let store = || RefCell::new(Store::new(room / count as u64));
        let shard = |(number, visits)| (Shard { number, store: store(), visits }, routes.clone());
        receivers.into_iter().enumerate().map(shard).collect()
    }

    /// Serves the other cores, until all the routes are gone.
    pub(crate) async fn serve(self: Rc<Self>) -> io::Result<()> {
        let mut visits = Vec::new();
        while self.visits.recv_all(&mut visits).await? > 0 {
            for (mut lane, back) in visits.drain(..) {
                lane.work(&mut self.store.borrow_mut());
                // The connection may have been cancelled.
                let _ = back.send(lane);
            }
        }
        Ok(())
    }
}

/// The way to every shard.
#[derive(Clone)]
pub(crate) struct Routes {
    shards: Arc<[Sender<Visit>]>,
    hasher: RandomState,
}

/// Takes the operations of one core's connections to their shards. Each applies its part in order.
pub(crate) struct Router {
    pub(crate) routes: Routes,
    pub(crate) home: Rc<Shard>,
}

impl Router {
    /// An empty lane for each shard.
    pub(crate) fn lanes(&self) -> Vec<Lane> {
        self.routes.shards.iter().map(|_| Lane::default()).collect()
    }

    /// Adds an operation to the lane of its key's shard, and returns which that is.
    pub(crate) fn add(
        &self,
        lanes: &mut [Lane],
        action: Action,
        key: &[u8],
        value: &[u8],
    ) -> usize {
        let mut hasher = self.routes.hasher.build_hasher();
        hasher.write(key);
        // One half of the hash picks the shard, and the other the place in it.
        let hash = hasher.finish();
        let shard = (((hash >> 32) * lanes.len() as u64) >> 32) as usize;
        lanes[shard].push(Operation { action, hash: hash as u32, key, value });
        shard
    }

    /// Has every lane worked that needs it, so that the shards work side by side.
    pub(crate) async fn visit_shards(&self, lanes: &mut [Lane]) -> io::Result<()> {
        let mut away = SmallVec::<[_; 4]>::new();
        for (number, lane) in lanes.iter_mut().enumerate() {
            if number != self.home.number && lane.needs_work() {
                let (back, returned) = remote::oneshot();
                self.routes.shards[number].send((mem::take(lane), back)).await?;
                away.push((number, returned));
            }
        }
        if lanes[self.home.number].needs_work() {
            lanes[self.home.number].work(&mut self.home.store.borrow_mut());
        }
        for (number, returned) in &mut away {
            lanes[*number] =
                returned.recv().await?.ok_or_else(|| io::Error::other("a shard has stopped"))?;
        }
        Ok(())
    }
}

//! Taking operations to the shards that hold their keys, in batches.
//!
//! A trip to another core costs more than most lanes' work, so a core works on any shard that is free.
//! It never waits for another core's shard: if that is busy, the lane goes to its owner.

use crate::lane::Lane;
use crate::store::{Action, Operation, Store};
use ringfence::remote::{self, OneshotSender, Receiver, Sender};
use smallvec::SmallVec;
use std::hash::{BuildHasher, Hasher, RandomState};
use std::sync::{Arc, Mutex};
use std::{io, mem};

/// How many lanes may queue for a shard before connections wait.
const QUEUE: usize = 1024;

type Visit = (Lane, OneshotSender<Lane>);

/// Aligned, so that work on one store does not take the next one's lock from another core's cache.
#[repr(align(64))]
struct SharedStore(Mutex<Store>);

impl SharedStore {
    fn work(&self, lane: &mut Lane) {
        lane.work(&mut self.0.lock().expect("no operation panics"));
    }
}

/// One core's part: it works on the lanes that found its store busy.
pub(crate) struct Shard {
    pub(crate) number: usize,
    stores: Arc<[SharedStore]>,
    visits: Receiver<Visit>,
}

impl Shard {
    /// A shard and the routes for each of `count` cores, with `room` bytes between them.
    pub(crate) fn all(count: usize, room: u64) -> Vec<(Shard, Routes)> {
        let (senders, receivers): (Vec<_>, Vec<_>) =
            (0..count).map(|_| remote::channel(QUEUE)).unzip();
        let store = |_| SharedStore(Mutex::new(Store::new(room / count as u64)));
        let stores: Arc<[_]> = (0..count).map(store).collect();
        let routes =
            Routes { shards: senders.into(), stores: stores.clone(), hasher: RandomState::new() };
        let shard =
            |(number, visits)| (Shard { number, stores: stores.clone(), visits }, routes.clone());
        receivers.into_iter().enumerate().map(shard).collect()
    }

    /// Serves the other cores, until all the routes are gone.
    pub(crate) async fn serve(self) -> io::Result<()> {
        let mut visits = Vec::new();
        while self.visits.recv_all(&mut visits).await? > 0 {
            for (mut lane, back) in visits.drain(..) {
                self.stores[self.number].work(&mut lane);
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
    stores: Arc<[SharedStore]>,
    hasher: RandomState,
}

/// Takes the operations of one core's connections to their shards. Each applies its part in order.
pub(crate) struct Router {
    pub(crate) routes: Routes,
    pub(crate) home: usize,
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

    /// Has every lane worked that needs it.
    pub(crate) async fn visit_shards(&self, lanes: &mut [Lane]) -> io::Result<()> {
        let mut away = SmallVec::<[_; 4]>::new();
        for (number, lane) in lanes.iter_mut().enumerate().filter(|(_, lane)| lane.needs_work()) {
            let store = &self.routes.stores[number];
            if number == self.home {
                store.work(lane);
            } else if store.0.try_lock().map(|mut store| lane.work(&mut store)).is_err() {
                let (back, returned) = remote::oneshot();
                self.routes.shards[number].send((mem::take(lane), back)).await?;
                away.push((number, returned));
            }
        }
        for (number, returned) in &mut away {
            lanes[*number] =
                returned.recv().await?.ok_or_else(|| io::Error::other("a shard has stopped"))?;
        }
        Ok(())
    }
}

//! A connection limit that all cores share.

use ringfence::Cancelled;
use ringfence::remote::{self, Receiver, Sender};

/// A channel of nothing is a fair semaphore: each message is a place that is taken.
pub(super) struct Limit {
    take: Sender<()>,
    give_back: Receiver<()>,
}

impl Limit {
    pub(super) fn new(connections: usize) -> Limit {
        let (take, give_back) = remote::channel(connections);
        Limit { take, give_back }
    }

    pub(super) async fn take(&self) -> Result<(), Cancelled> {
        let place = self.take.reserve().await?.and_then(|place| place.send(()).ok());
        place.expect("the receiver lives as long as the sender");
        Ok(())
    }

    pub(super) fn give_back(&self) {
        let _ = self.give_back.try_recv();
    }
}

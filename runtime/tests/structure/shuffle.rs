//! Seeded mixes of waiting, dropping and cancelling, after which nothing may be lost.

use crate::{Gauge, turns};
use ringfence::sync::{Semaphore, channel};
use ringfence::{Cancelled, scope};
use ringfence_testkit::{LONG, on_every_backend, poll_once};
use std::cell::RefCell;
use std::pin::pin;
use std::task::Poll;

struct Dice(RefCell<fastrand::Rng>);

impl Dice {
    fn new(seed: u64) -> Dice {
        Dice(RefCell::new(fastrand::Rng::with_seed(seed)))
    }

    fn roll(&self) -> usize {
        self.0.borrow_mut().usize(..4)
    }

    /// Runs `wait`, and after a few turns may drop it or cancel it.
    async fn disturb<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        match self.roll() {
            0 => {
                let mut wait = pin!(wait);
                if let Poll::Ready(output) = poll_once(wait.as_mut()).await {
                    return Some(output);
                }
                turns(self.roll()).await.ok().and(None)
            }
            1 => {
                let cancelled = scope("disturb").fail_fast(async |s| {
                    let task = s.spawn("wait", async { Ok(wait.await) });
                    turns(self.roll()).await?;
                    task.cancel();
                    Ok::<_, Cancelled>(task.await.ok())
                });
                cancelled.await.unwrap()
            }
            _ => Some(wait.await),
        }
    }
}

#[test]
fn every_message_is_received_exactly_once() {
    on_every_backend(async || {
        for seed in 0..8 {
            let (dice, received) = (&Dice::new(seed), &RefCell::new(Vec::new()));
            let (sender, receiver) = channel(1 + dice.roll());
            let all = scope("all").timeout(LONG).fail_fast(async |s| -> Result<_, Cancelled> {
                for first in [0, 40, 80] {
                    let (sender, receiver) = (sender.clone(), receiver.clone());
                    s.spawn("sender", async move {
                        for message in first..first + 40 {
                            let room = loop {
                                if let Some(Ok(room)) = dice.disturb(sender.reserve()).await {
                                    break room.unwrap();
                                }
                            };
                            room.send(message).unwrap();
                        }
                        Ok(())
                    });
                    s.spawn("receiver", async move {
                        loop {
                            match dice.disturb(receiver.recv()).await {
                                Some(Ok(Some(message))) => received.borrow_mut().push(message),
                                Some(Ok(None)) => return Ok(()),
                                _ => {}
                            }
                        }
                    });
                }
                drop(sender);
                Ok(())
            });
            all.await.unwrap();
            received.borrow_mut().sort();
            assert_eq!(received.take(), Vec::from_iter(0..120), "seed {seed}");
        }
    });
}

#[test]
fn permits_are_neither_lost_nor_made() {
    on_every_backend(async || {
        for seed in 0..8 {
            let (dice, semaphore, inside) = (Dice::new(seed), Semaphore::new(3), Gauge::default());
            let user = async || -> Result<(), Cancelled> {
                for _ in 0..20 {
                    if let Some(Ok(_permit)) = dice.disturb(semaphore.acquire()).await {
                        let _inside = inside.enter();
                        turns(dice.roll()).await?;
                    }
                }
                Ok(())
            };
            scope("users").timeout(LONG).collect_all((0..8).map(|_| user())).await.unwrap();
            assert_eq!((inside.peak.get(), semaphore.available()), (3, 3), "seed {seed}");
        }
    });
}

//! Policies, back-pressure and supervision, on every backend.

mod channel;
mod classic;
mod collect_all;
mod fan_out;
mod locks;
mod mixed_errors;
mod permits;
mod quorum;
mod ready;
mod restart;
mod select;
mod shuffle;
mod workers;

use ringfence::sync::Event;
use ringfence::task::yield_now;
use ringfence::{Cancelled, shield};
use ringfence_testkit::{LONG, on_virtual_clock};
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

/// What has happened, in order.
#[derive(Default)]
struct Log(RefCell<Vec<String>>);

impl Log {
    fn push(&self, entry: impl Into<String>) {
        self.0.borrow_mut().push(entry.into());
    }

    fn take(&self) -> Vec<String> {
        self.0.take()
    }

    /// Runs until it is cancelled, and then takes several turns to clean up.
    async fn hang<T>(&self, name: &str) -> io::Result<T> {
        let cancelled = forever::<T>().await;
        shield("cleanup", LONG, turns(3)).await?;
        self.push(format!("{name} stopped"));
        cancelled
    }
}

/// Counts the values that are alive, and the most that ever were.
#[derive(Default)]
struct Gauge {
    now: Cell<usize>,
    peak: Cell<usize>,
}

impl Gauge {
    fn enter(&self) -> impl Sized {
        struct Entered<'a>(&'a Gauge);
        impl Drop for Entered<'_> {
            fn drop(&mut self) {
                self.0.now.update(|now| now - 1);
            }
        }
        self.now.update(|now| now + 1);
        self.peak.update(|peak| peak.max(self.now.get()));
        Entered(self)
    }
}

async fn forever<T>() -> io::Result<T> {
    Err(Event::new().wait().await.expect_err("nobody sets it").into())
}

/// Lets every other task have `count` turns.
async fn turns(count: usize) -> Result<(), Cancelled> {
    for _ in 0..count {
        yield_now().await?;
    }
    Ok(())
}

fn fail<T>(message: &str) -> io::Result<T> {
    Err(io::Error::other(message))
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The message of the panic that `future` must end in.
async fn panic_of(future: impl Future) -> String {
    let mut future = pin!(future);
    let payload: Box<dyn Any + Send> =
        poll_fn(|cx| match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx))) {
            Ok(polled) => polled.map(|_| panic!("it did not panic")),
            Err(payload) => Poll::Ready(payload),
        })
        .await;
    let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
    text.unwrap_or_else(|| *payload.downcast().unwrap())
}

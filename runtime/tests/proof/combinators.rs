//! Futures of the kind that users bring from other crates.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

pub(crate) async fn select<T>(a: impl Future<Output = T>, b: impl Future<Output = T>) -> T {
    let (mut a, mut b) = (pin!(a), pin!(b));
    poll_fn(|cx| match a.as_mut().poll(cx) {
        Poll::Pending => b.as_mut().poll(cx),
        ready => ready,
    })
    .await
}

pub(crate) async fn join<A: Future, B: Future>(a: A, b: B) -> (A::Output, B::Output) {
    fn advance<F: Future>(
        future: std::pin::Pin<&mut F>,
        output: &mut Option<F::Output>,
        cx: &mut Context<'_>,
    ) -> bool {
        if output.is_none()
            && let Poll::Ready(ready) = future.poll(cx)
        {
            *output = Some(ready);
        }
        output.is_some()
    }
    let (mut a, mut b, mut first, mut second) = (pin!(a), pin!(b), None, None);
    poll_fn(|cx| match advance(a.as_mut(), &mut first, cx) & advance(b.as_mut(), &mut second, cx) {
        true => Poll::Ready(first.take().zip(second.take()).unwrap()),
        false => Poll::Pending,
    })
    .await
}

/// Polls `future` with a waker of its own, and only after that has been called.
pub(crate) async fn rewrap<F: Future>(future: F) -> F::Output {
    struct Relay(AtomicBool, Mutex<Waker>);
    impl Wake for Relay {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
            let outer = self.1.lock().unwrap().clone();
            outer.wake();
        }
    }
    let relay = Arc::new(Relay(AtomicBool::new(true), Mutex::new(Waker::noop().clone())));
    let (waker, mut future) = (Waker::from(relay.clone()), pin!(future));
    poll_fn(|cx| {
        relay.1.lock().unwrap().clone_from(cx.waker());
        match relay.0.swap(false, Ordering::Relaxed) {
            true => future.as_mut().poll(&mut Context::from_waker(&waker)),
            false => Poll::Pending,
        }
    })
    .await
}

pub(crate) async fn catch<F: Future>(future: F) -> Result<F::Output, Box<dyn Any + Send>> {
    let mut future = pin!(future);
    poll_fn(|cx| match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx))) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
    .await
}

//! Telling a wait from a spin.

use std::future::poll_fn;
use std::pin::pin;

/// Runs `future`, and adds one to `polls` each time it is polled.
pub async fn counting_polls<F: Future>(polls: &mut usize, future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|cx| {
        *polls += 1;
        future.as_mut().poll(cx)
    })
    .await
}

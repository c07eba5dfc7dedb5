//! Going by polls, and not by the clock.

use ringfence::Cancelled;
use ringfence::task::yield_now;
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

/// Lets the other tasks get as far as their first real wait, and gives the kernel what they have
/// started. It counts turns of the core, so a busy machine makes no difference.
pub async fn settle() -> Result<(), Cancelled> {
    for _ in 0..4 {
        yield_now().await?;
    }
    Ok(())
}

//! Has a million tasks wait at once, says when they have ended, and then idles until it is killed.

use std::time::Duration;

use anyhow::Result;
use ringfence::time::sleep;
use ringfence::{Cores, Runtime, ScopeError, scope};

const TASKS: usize = 1_000_000;

/// With any argument it runs on a thread of `Cores`, for which the allocator has a separate heap.
fn main() -> Result<()> {
    if std::env::args().len() == 1 {
        return Runtime::new()?.block_on(burst());
    }
    Cores::new().count(1).run(async |_| burst().await).map(drop).map_err(ScopeError::into_cause)
}

async fn burst() -> Result<()> {
    let tasks = scope("burst").fail_fast(async |s| {
        (0..TASKS).for_each(|_| _ = s.spawn("task", sleep(Duration::from_secs(1))));
        Ok(())
    });
    tasks.await?;
    lab::report(&serde_json::json!({ "tasks": TASKS }))?;
    Ok(sleep(Duration::MAX).await?)
}

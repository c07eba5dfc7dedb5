//! A fixed group of workers over a bounded queue.

use crate::error::ScopeError;
use crate::scope::ScopeBuilder;
use crate::sync::Receiver;

impl ScopeBuilder {
    /// Runs `count` workers, which give each message of `queue` to `work`, until its senders are
    /// gone and it is empty. While all are busy the queue fills, and its senders wait.
    ///
    /// The first error cancels the group, as in [`fail_fast`](Self::fail_fast). To go on after a
    /// bad message, handle its error inside `work`.
    ///
    /// # Cancellation
    /// Work in progress is cancelled. Messages that no worker has taken stay in `queue`.
    ///
    /// # Panics
    /// If `count` is zero.
    #[track_caller]
    pub fn workers<T, E>(
        self,
        count: usize,
        queue: &Receiver<T>,
        work: impl AsyncFn(T) -> Result<(), E>,
    ) -> impl Future<Output = Result<(), ScopeError<E>>> {
        assert!(count > 0, "a group of 0 workers would never empty its queue: use 1 or more");
        async move {
            let worker = async || {
                // A receive that is cancelled fails the scope by itself (G6).
                while let Ok(Some(message)) = queue.recv().await {
                    work(message).await?;
                }
                Ok(())
            };
            self.fail_fast(async |s| {
                (0..count).for_each(|_| drop(s.spawn("worker", worker())));
                Ok(())
            })
            .await
        }
    }
}

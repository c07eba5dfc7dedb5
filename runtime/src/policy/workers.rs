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
    /// ```
    /// use ringfence::{scope, sync::channel};
    /// use std::{cell::Cell, io};
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let ((jobs, queue), total) = (channel(8), Cell::new(0));
    /// let pipeline = scope("pipeline").fail_fast(async |s| -> io::Result<()> {
    ///     s.spawn("producer", async move {
    ///         for job in 1..=100 {
    ///             jobs.send(job).await?; // waits while 4 are in work and 8 are queued
    ///         }
    ///         Ok(())
    ///     });
    ///     let work = async |job| io::Result::Ok(total.set(total.get() + job));
    ///     Ok(scope("workers").workers(4, &queue, work).await?)
    /// });
    /// pipeline.await?;
    /// assert_eq!(total.get(), 5050);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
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

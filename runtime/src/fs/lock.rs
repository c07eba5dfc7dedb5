//! Advisory locks on whole files.

use super::threads::RETRY_PAUSE;
use super::{File, call};
use crate::driver::file::{FileCall, Lock};
use crate::time::sleep;
use std::io;
use std::sync::atomic::Ordering;

/// These are the locks of `flock(2)` and of [`std::fs::File::lock`]. They keep out only those who
/// lock too. A lock belongs to the `File`, whichever task took it, and ends when that is closed.
impl File {
    /// Takes the exclusive lock, unless another open file holds any lock.
    ///
    /// ```
    /// use ringfence::fs::File;
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let dir = dir.path();
    /// # ringfence::Runtime::new()?.block_on(async {
    /// let ours = File::create(dir.join("lock")).await?;
    /// let theirs = File::open(dir.join("lock")).await?;
    /// ours.try_lock().await?;
    /// assert_eq!(theirs.try_lock().await.unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    /// ours.unlock().await?;
    /// theirs.lock().await?;
    /// # std::io::Result::Ok(()) })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// `WouldBlock` if it is taken.
    /// `InvalidInput` if this file holds a shared lock, which Linux would drop on a failed attempt.
    ///
    /// # Cancellation
    /// Unless this succeeds, the lock has not been taken.
    pub async fn try_lock(&self) -> io::Result<()> {
        self.set_lock(Lock::Exclusive).await?.then_some(()).ok_or_else(taken)
    }

    /// Takes a shared lock. It fails with `WouldBlock` if another open file holds the exclusive one.
    ///
    /// # Cancellation
    /// As for [`try_lock`](Self::try_lock).
    pub async fn try_lock_shared(&self) -> io::Result<()> {
        self.set_lock(Lock::Shared).await?.then_some(()).ok_or_else(taken)
    }

    /// Waits for the exclusive lock, by trying every 10 ms. Waiters get it in no set order.
    ///
    /// # Errors
    /// As for [`try_lock`](Self::try_lock).
    ///
    /// # Cancellation
    /// Fails at once, and the lock has not been taken.
    pub async fn lock(&self) -> io::Result<()> {
        self.wait_for_lock(Lock::Exclusive).await
    }

    /// Waits for a shared lock, as [`lock`](Self::lock) does.
    ///
    /// # Cancellation
    /// As for `lock`.
    pub async fn lock_shared(&self) -> io::Result<()> {
        self.wait_for_lock(Lock::Shared).await
    }

    /// Gives up the lock, if this file holds one.
    ///
    /// # Cancellation
    /// It is refused in a cancelled scope. The lock then lasts until the file is closed.
    pub async fn unlock(&self) -> io::Result<()> {
        self.set_lock(Lock::None).await.map(drop)
    }

    /// A thread that waited in `flock` could not be cancelled.
    async fn wait_for_lock(&self, lock: Lock) -> io::Result<()> {
        while !self.set_lock(lock).await? {
            sleep(RETRY_PAUSE).await?;
        }
        Ok(())
    }

    async fn set_lock(&self, lock: Lock) -> io::Result<bool> {
        if lock == Lock::Exclusive && self.has_shared_lock.load(Ordering::Relaxed) {
            let message = "a shared lock cannot become exclusive in one step: `unlock` it first";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        match call::run(FileCall::Lock { file: self.inner.clone(), lock }).await {
            Ok(_) => self.has_shared_lock.store(lock == Lock::Shared, Ordering::Relaxed),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}

fn taken() -> io::Error {
    io::Error::new(
        io::ErrorKind::WouldBlock,
        "another open file holds the lock: wait for it with `lock`",
    )
}

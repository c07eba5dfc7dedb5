//! Taking many permits at once: the semaphore's counts, and the lock for readers and a writer.

use ringfence::sync::{RwLock, RwLockReadGuard, Semaphore, UnboundedSender};
use ringfence::time::timeout;
use ringfence::{Reason, scope};
use ringfence_testkit::*;
use std::pin::pin;

#[test]
fn a_semaphore_starts_at_zero_and_serves_large_and_small_waits_in_order() {
    on_every_backend(async || {
        let semaphore = Semaphore::new(0);
        let (mut three, mut one) = (pin!(semaphore.acquire_many(3)), pin!(semaphore.acquire()));
        assert!(poll_once(three.as_mut()).await.is_pending());
        semaphore.add_permits(2);
        assert!(poll_once(one.as_mut()).await.is_pending() && semaphore.try_acquire().is_none());
        semaphore.add_permits(2);
        let (three, one) = (three.await.unwrap(), one.await.unwrap());
        assert_eq!(semaphore.available(), 0);
        one.forget();
        drop(three);
        assert!(semaphore.try_acquire_many(4).is_none() && semaphore.try_acquire_many(3).is_some());
        semaphore.add_permits(usize::MAX);
        assert_eq!(semaphore.available(), usize::MAX);
    });
}

#[test]
fn a_large_wait_that_is_given_up_frees_those_behind_it_granted_or_not() {
    on_every_backend(async || {
        for added in [0, 1] {
            let semaphore = Semaphore::new(2);
            let (mut three, mut two) =
                (Box::pin(semaphore.acquire_many(3)), pin!(semaphore.acquire_many(2)));
            assert!(poll_once(three.as_mut()).await.is_pending());
            assert!(poll_once(two.as_mut()).await.is_pending());
            semaphore.add_permits(added);
            drop(three);
            let _two = timeout(LONG, two).await.unwrap();
            assert_eq!(semaphore.available(), added);
        }
    });
}

#[test]
fn closing_a_semaphore_fails_its_waits_and_cancels_no_scope() {
    on_every_backend(async || {
        let semaphore = Semaphore::new(1);
        let closing = scope("closing").fail_fast(async |s| {
            s.spawn("waiter", semaphore.acquire_many(2));
            settle().await?;
            semaphore.close();
            Ok(())
        });
        let error = closing.await.unwrap_err();
        assert_eq!((error.failures()[0].task(), error.cancelled()), ("waiter", None));
        assert_eq!(semaphore.acquire().await.unwrap_err().scope(), "semaphore");
        assert!(semaphore.is_closed() && semaphore.try_acquire().is_none());
    });
}

#[test]
fn readers_share_the_lock_and_do_not_starve_a_writer() {
    on_every_backend(async || {
        let lock = RwLock::new(0);
        let readers = (lock.read().await.unwrap(), lock.try_read().unwrap());
        let (mut write, mut read) = (pin!(lock.write()), pin!(lock.read()));
        assert!(poll_once(write.as_mut()).await.is_pending());
        assert!(poll_once(read.as_mut()).await.is_pending() && lock.try_read().is_none());
        drop(readers);
        let mut writer = write.await.unwrap();
        assert!(poll_once(read.as_mut()).await.is_pending() && lock.try_write().is_none());
        *writer = 7;
        drop(writer);
        let reader = read.await.unwrap();
        assert_eq!(timeout(SHORT, lock.write()).await.unwrap_err().reason(), Reason::Deadline);
        assert_eq!((*reader, *lock.try_read().unwrap()), (7, 7));
    });
    assert_travels!(false: RwLock<u8>, RwLockReadGuard<'static, u8>, UnboundedSender<u8>);
}

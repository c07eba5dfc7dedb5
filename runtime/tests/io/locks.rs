use ringfence::fs::File;
use ringfence::time::timeout;
use ringfence_testkit::*;
use std::io::ErrorKind;
use std::pin::pin;

#[test]
fn locks_exclude_each_other_and_those_of_the_standard_library() {
    in_own_process(|| {
        with_real_pools(async |_| {
            let dir = scratch();
            let path = &dir.join("lock");
            let (one, other) = (File::create(path).await?, File::open(path).await?);
            one.try_lock_shared().await.and(other.try_lock_shared().await)?;
            other.unlock().await?;
            assert_eq!(one.try_lock().await.unwrap_err().kind(), ErrorKind::InvalidInput);
            let kind = other.try_lock().await.map_err(|error| error.kind());
            assert_eq!(kind, Err(ErrorKind::WouldBlock), "the refusal cost the shared lock");
            one.unlock().await?;
            one.lock().await?;
            assert_eq!(other.try_lock_shared().await.unwrap_err().kind(), ErrorKind::WouldBlock);
            assert!(std::fs::File::open(path)?.try_lock_shared().is_err());

            assert_eq!(timeout(SHORT, other.lock()).await.unwrap_err().kind(), ErrorKind::TimedOut);
            let mut waiting = pin!(other.lock_shared());
            assert!(poll_once(waiting.as_mut()).await.is_pending());
            drop(one);
            waiting.await
        });
    });
}

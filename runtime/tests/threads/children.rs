use crate::{cores, panic_text};
use ringfence::remote::{channel, oneshot, run_on};
use ringfence::time::{deadline, sleep, timeout};
use ringfence::{CancelHandle, Cancelled, Reason, core_index, scope, shield};
use ringfence_net::TcpStream;
use ringfence_testkit::{LONG, SHORT, on_every_backend, pair, poll_once, with_real_backends};
use std::panic::catch_unwind;
use std::time::Duration;
use std::{io, mem};

/// Runs `test` on core 0 of two. Core 1 has nothing to do but host.
fn on_core_0(test: impl AsyncFn() + Sync) {
    with_real_backends(|builder| {
        let ended = cores(2, builder).run(async |_| -> io::Result<_> {
            if core_index() == Some(0) {
                test().await;
            }
            Ok(())
        });
        ended.unwrap();
    });
}

async fn hang() -> io::Result<()> {
    Ok(sleep(Duration::MAX).await?)
}

#[test]
fn a_child_runs_there_with_its_parents_deadline_and_can_call_back() {
    on_core_0(async || {
        let test = timeout(LONG, async {
            let child = run_on(1, "there", async |_| {
                let back = run_on(0, "back", async |_| io::Result::Ok(core_index())).await?;
                io::Result::Ok((core_index(), back, deadline()))
            });
            assert_eq!(child.await?, (Some(1), Some(0), deadline()));
            io::Result::Ok(())
        });
        test.await.unwrap();
    });
}

#[test]
fn a_deadline_is_a_cancellation_and_no_failure_whichever_core_sees_it_first() {
    on_core_0(async || {
        for _ in 0..20 {
            let parent = scope("parent").timeout(SHORT).fail_fast(async |s| -> io::Result<_> {
                s.spawn("child", async { Ok(run_on(1, "hang", async |_| hang().await).await?) });
                Ok(())
            });
            let error = parent.await.unwrap_err();
            let why = error.cancelled().unwrap();
            assert_eq!((why.reason(), why.scope()), (Reason::Deadline, "parent"));
            assert!(error.failures().is_empty(), "{error:?}");
        }
    });
}

#[test]
fn a_cancel_crosses_over_and_the_parent_joins_the_cleanup_even_if_the_future_is_dropped() {
    on_core_0(async || {
        for (dropped, reason) in [(false, Reason::Shutdown), (true, Reason::Request)] {
            let (handle, (tell, told)) = (CancelHandle::new(), channel(2));
            let parent = scope("parent").cancel_on(&handle).fail_fast(async |_| {
                let mut child = Box::pin(run_on(1, "child", async move |_| {
                    tell.try_send(None).unwrap();
                    let why = Cancelled::from_io(&hang().await.unwrap_err());
                    shield("flush", LONG, sleep(SHORT * 4)).await?;
                    tell.try_send(why.map(|why| why.reason())).unwrap();
                    io::Result::Ok(())
                }));
                assert!(poll_once(child.as_mut()).await.is_pending());
                told.recv().await?;
                if !dropped {
                    handle.cancel_with(reason);
                    child.await.unwrap_err();
                }
                io::Result::Ok(())
            });
            assert_eq!(parent.await.is_ok(), dropped);
            assert_eq!(told.try_recv(), Some(Some(reason)));
        }
    });
}

#[test]
fn twenty_thousand_children_are_cancelled_at_once() {
    on_core_0(async || {
        let parent = scope("parent").fail_fast(async |s| {
            for _ in 0..20_000 {
                s.spawn("child", async { Ok(run_on(1, "hang", async |_| hang().await).await?) });
            }
            s.spawn("last", async { Ok(()) }).await?;
            Err::<(), _>(io::Error::other("enough"))
        });
        let error = parent.await.unwrap_err();
        assert_eq!((error.failures().len(), error.after_cancel().len()), (1, 20_000));
    });
}

#[test]
fn a_failure_comes_back_with_its_tasks_name() {
    on_core_0(async || {
        let child = run_on(1, "child", async |s| {
            s.spawn("disk", async { Err::<(), _>(io::ErrorKind::StorageFull.into()) });
            hang().await
        });
        let error = child.await.unwrap_err();
        assert_eq!(error.failures()[0].task(), "disk");
        assert_eq!(error.into_cause().kind(), io::ErrorKind::StorageFull);
    });
}

#[test]
fn a_panic_resumes_in_the_parent_and_spares_the_host() {
    on_core_0(async || {
        let mut caught = None;
        let keep = |failure: ringfence::Failure<io::Error>| {
            caught = Some(failure.into_fault());
            std::ops::ControlFlow::Continue(())
        };
        let parent = scope("parent").supervise(keep, async |s| {
            let child = run_on(1, "child", async |_| -> io::Result<()> { panic!("there") });
            s.spawn("child", async { Ok(child.await?) }).await.unwrap_err();
            Ok(run_on(1, "again", async |_| io::Result::Ok(1)).await?)
        });
        assert_eq!(parent.await.unwrap(), 1);
        let Some(ringfence::Fault::Panic(panic)) = caught else { panic!("{caught:?}") };
        let resumed = catch_unwind(std::panic::AssertUnwindSafe(|| panic.resume()));
        assert_eq!(panic_text(resumed.unwrap_err()), "there");
    });
}

#[test]
fn a_forgotten_child_does_not_keep_the_cores_running() {
    on_core_0(async || {
        let (start, mut started) = oneshot();
        let mut child = Box::pin(run_on(1, "child", async |_| {
            start.send(()).unwrap();
            hang().await
        }));
        assert!(poll_once(child.as_mut()).await.is_pending());
        assert_eq!(started.recv().await, Ok(Some(())));
        mem::forget(child);
    });
}

#[test]
fn a_core_that_does_not_exist_is_an_error() {
    let refusal = async |core| {
        run_on(core, "child", async |_| io::Result::Ok(())).await.unwrap_err().into_cause()
    };
    on_core_0(async || assert!(refusal(2).await.to_string().contains("from 0 to 1")));
    on_every_backend(async || assert!(refusal(0).await.to_string().contains("`Cores`")));
}

#[test]
fn a_live_connection_moves_with_its_unread_bytes() {
    on_core_0(async || {
        let moved = scope("move").fail_fast(async |s| -> io::Result<_> {
            let (client, server) = pair().await;
            client.send_all(b"one two ").await?;
            assert_eq!(*server.read_exact(s.pool(), 4).await?, *b"one ");
            let (server, unread) = server.into_std().await?;
            assert_eq!(unread, b"two ");
            client.send_all(b"three").await?;
            run_on(1, "moved", async move |s| {
                let server = TcpStream::from_std(server)?;
                server.unread(&unread);
                server.send_all(server.read_exact(s.pool(), 9).await?).await
            })
            .await?;
            Ok(client.read_exact(s.pool(), 9).await?.to_vec())
        });
        assert_eq!(moved.await.unwrap(), b"two three");
    });
}

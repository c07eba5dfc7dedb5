//! What the child of a `fork` can use, and what its parent keeps.

use nix::sys::signal::{SIGTERM, SIGUSR1, raise};
use ringfence::blocking;
use ringfence::signal::{Signal, Signals};
use ringfence::task::yield_now;
use ringfence::time::timeout;
use ringfence_net::{Server, SharedPort, TcpListener};
use ringfence_testkit::*;
use std::net;
use std::panic::{self, AssertUnwindSafe, catch_unwind};

#[test]
fn a_server_that_caught_signals_before_a_fork_stops_on_one_in_the_child() {
    in_own_process(|| {
        with_real_backends(|builder| {
            let server = Server::new(SharedPort::bind(ANY_PORT).unwrap());
            let server = server.cores(crate::cores(1, builder)).stop_on_signals().unwrap();
            let server = server.on_core_start(|_| Ok(raise(SIGTERM)?));
            fork(|| assert!(server.serve(async |_, _| Ok(())).unwrap().is_clean())).join();
        });
    });
}

#[test]
fn a_childs_signals_and_jobs_are_its_own() {
    in_own_process(|| {
        with_real_backends(|builder| {
            let signals = Signals::new([Signal::User1, Signal::Terminate]).unwrap();
            let check = |raised, expected| {
                run(&builder, async {
                    assert_eq!(timeout(LONG, blocking("job", |_| 7)).await.unwrap(), 7);
                    raise(raised).unwrap();
                    assert_eq!(timeout(LONG, signals.recv()).await.unwrap(), expected);
                });
            };
            check(SIGUSR1, Signal::User1);
            fork(|| check(SIGTERM, Signal::Terminate)).join();
            check(SIGUSR1, Signal::User1);
        });
    });
}

#[test]
fn a_runtime_from_before_a_fork_names_it_and_goes_on_working_in_the_parent() {
    in_own_process(|| {
        with_real_backends(|builder| {
            let (runtime, listener) =
                (builder.build().unwrap(), TcpListener::bind(ANY_PORT).unwrap());
            runtime.block_on(timeout(SHORT, listener.accept())).unwrap_err();
            let mut inherited = Some((runtime, listener));
            let child = fork(|| {
                let (runtime, listener) = inherited.take().unwrap();
                panic::set_hook(Box::new(|_| {}));
                let refused = catch_unwind(AssertUnwindSafe(|| runtime.block_on(async {})));
                assert!(refused.unwrap_err().downcast::<String>().unwrap().contains("forked"));
                drop(listener);
                drop(runtime);
            });
            child.join();

            let (runtime, listener) = inherited.unwrap();
            let accepted = runtime.block_on(timeout(LONG, async {
                let mut accept = std::pin::pin!(listener.accept());
                assert!(poll_once(accept.as_mut()).await.is_pending());
                yield_now().await?;
                let _client = net::TcpStream::connect(listener.local_addr()?)?;
                accept.await
            }));
            accepted.unwrap();
        });
    });
}

//! The page's promises, on every backend. Where it matters they are checked at the peer's socket.

use crate::backends::Backends;
use crate::page::build_page;
use crate::wire::{receive, send};
use ringfence::buf::Pool;
use ringfence::observe::stats;
use ringfence::time::timeout;
use ringfence::{CancelHandle, Reason, scope};
use ringfence_net::{TcpListener, TcpStream};
use ringfence_testkit::{ANY_PORT, LONG, on_every_backend};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

/// The listeners of the users' backend and of the shop's, and their addresses.
fn listen() -> ([TcpListener; 2], [SocketAddr; 2]) {
    let listeners = [(); 2].map(|()| TcpListener::bind(ANY_PORT).unwrap());
    let addresses = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
    (listeners, addresses)
}

/// Takes the page's three requests, and gives their connections with that of `orders` last.
async fn requests([users, shop]: &[TcpListener; 2], pool: Pool<'_>) -> io::Result<Vec<TcpStream>> {
    let mut streams = Vec::new();
    for listener in [users, users, shop] {
        let (stream, _) = listener.accept().await?;
        receive(&stream, pool).await?;
        streams.push(stream);
    }
    Ok(streams)
}

async fn assert_called_off(streams: &[TcpStream], pool: Pool<'_>) -> io::Result<()> {
    for stream in streams {
        assert_eq!(timeout(LONG, receive(stream, pool)).await?, "never mind");
        assert!(timeout(LONG, stream.recv(pool)).await?.is_none());
    }
    Ok(())
}

#[test]
fn success() {
    on_every_backend(async || {
        let ((listeners, addresses), backends) = (listen(), Backends::default());
        let test = scope("test").fail_fast(async |s| {
            s.spawn_background("backends", backends.serve(&listeners));
            Ok(build_page(addresses, LONG, &backends.caller).await?)
        });
        let page = test.await.unwrap();
        assert_eq!([page.profile, page.orders], ["user 42", "2 posts, 1 gate"]);
        assert_eq!(page.recommendations.unwrap(), "a longer fence");
    });
}

#[test]
fn a_failure_waits_for_the_siblings_cleanup_and_reports_exactly_one_error() {
    on_every_backend(async || {
        let (listeners, addresses) = listen();
        let test = scope("test").fail_fast(async |s| {
            let peers = s.spawn("peers", async {
                let streams = requests(&listeners, s.pool()).await?;
                send(&streams[2], "!down").await?;
                Ok(streams)
            });
            let error = build_page(addresses, LONG, &CancelHandle::new()).await.unwrap_err();
            assert_eq!(error.to_string(), "`orders` failed: down");
            assert_eq!((error.failures().len(), error.cancelled()), (1, None));
            // The page's future is gone, so whatever the peers read now was sent before it returned.
            assert_called_off(&peers.await?[..2], s.pool()).await
        });
        test.await.unwrap();
    });
}

#[test]
fn a_timeout_leaves_no_reader_running() {
    on_every_backend(async || {
        // The kernel accepts their connections, and nobody answers.
        let (_silent, addresses) = listen();
        let budget = Duration::from_millis(50);
        let error = build_page(addresses, budget, &CancelHandle::new()).await.unwrap_err();
        assert_eq!(error.to_string(), "`page` ran out of time");
        assert_eq!((stats().tasks, stats().operations, stats().buffers), (0, 0, 0));
    });
}

#[test]
fn an_outside_cancel_is_not_disguised_as_success() {
    on_every_backend(async || {
        let ((listeners, addresses), caller) = (listen(), CancelHandle::new());
        let test = scope("test").fail_fast(async |s| {
            let page = s.spawn_optional("page", build_page(addresses, LONG, &caller));
            let streams = requests(&listeners, s.pool()).await?;
            caller.cancel();
            let error = page.await?.unwrap_err();
            assert_eq!(error.cancelled().unwrap().reason(), Reason::Request);
            assert!(error.failures().is_empty());
            assert_called_off(&streams, s.pool()).await
        });
        test.await.unwrap();
    });
}

#[test]
fn an_invalid_budget_is_refused_before_any_dependency_starts() {
    on_every_backend(async || {
        let (_listeners, addresses) = listen();
        let before = stats().operations_started;
        let error = build_page(addresses, Duration::ZERO, &CancelHandle::new()).await.unwrap_err();
        assert_eq!(error.cancelled().unwrap().reason(), Reason::Deadline);
        assert!(error.after_cancel().is_empty());
        assert_eq!(stats().operations_started, before);
    });
}

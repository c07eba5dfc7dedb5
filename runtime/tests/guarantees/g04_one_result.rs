//! G4: when a completion races with a cancellation, the kernel's answer stands.

use crate::support::*;
use ringfence::observe::stats;
use ringfence::task::{cancellable, yield_now};
use ringfence::time::{sleep, timeout};
use ringfence_net::{TcpListener, TcpStream};
use ringfence_testkit::*;
use std::io::Write;
use std::net::Shutdown;
use std::pin::pin;
use std::time::Duration;

/// Starts `operation` under a timeout, lets `complete` finish it unseen, and cancels. Only then is
/// it polled again.
async fn completed_first<T>(
    operation: impl Future<Output = Outcome<T>>,
    complete: impl Future<Output = ()>,
) -> T {
    let raced = job(async |_, cancel| {
        let mut operation = pin!(timeout(LONG, operation));
        assert!(poll_once(operation.as_mut()).await.is_pending());
        complete.await;
        wait_until(|| stats().operations == 0).await;
        cancel();
        operation.await
    });
    raced.await.unwrap()
}

#[test]
fn an_operation_that_completed_before_the_cancel_is_a_success() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let address = listener.local_addr().unwrap();
        let client = completed_first(TcpStream::connect(address), async {}).await;
        let (server, _) = completed_first(listener.accept(), async {}).await;
        completed_first(client.send_all("x"), async {}).await;
        with_pool(async |pool| {
            let end = async { client.shutdown(Shutdown::Write).await.unwrap() };
            assert_eq!(&*completed_first(server.recv(pool), end).await.unwrap(), b"x");
            Ok(())
        })
        .await;
        let elapsed = async { sleep(SHORT * 2).await.unwrap() };
        completed_first(async { Ok(sleep(SHORT).await?) }, elapsed).await;
    });
}

#[test]
fn a_timeout_keeps_a_result_that_came_in_the_turn_of_its_deadline() {
    on_real_backends(async || {
        let (_client, server) = pair_with_std().await;
        timeout(Duration::from_nanos(1), server.send_all("x")).await.unwrap();
        assert_eq!(server.bytes_sent(), 1);
    });
}

#[test]
fn bytes_that_race_with_the_cancel_are_delivered_exactly_once() {
    on_real_backends(async || {
        let (mut client, server) = pair_with_std().await;
        with_pool(async |pool| {
            for byte in 0..=u8::MAX {
                let raced = job(async |_, cancel| {
                    let mut recv = pin!(server.recv(pool));
                    assert!(poll_once(recv.as_mut()).await.is_pending());
                    yield_now().await?;
                    client.write_all(&[byte])?;
                    cancel();
                    recv.await
                });
                let delivered = match raced.await {
                    Ok(delivered) => delivered,
                    Err(_) => timeout(LONG, server.recv(pool)).await?,
                };
                assert_eq!(*delivered.unwrap(), [byte]);
            }
            Ok(())
        })
        .await;
    });
}

#[test]
fn a_send_fails_exactly_when_it_did_not_go_out() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let mut succeeded = Vec::new();
        for byte in 0..=u8::MAX {
            let raced = job(async |_, cancel| {
                let mut send = pin!(client.send_all(vec![byte]));
                assert!(poll_once(send.as_mut()).await.is_pending());
                for _ in 0..byte % 3 {
                    yield_now().await?;
                }
                cancel();
                send.await
            });
            succeeded.extend(raced.await.map(|()| byte));
        }
        client.shutdown(Shutdown::Write).await.unwrap();
        assert!(succeeded.len() < 256, "no cancel won");
        assert_eq!(with_pool(async |pool| recv_to_end(&server, pool).await).await, succeeded);
    });
}

#[test]
fn a_cancellable_future_that_is_ready_keeps_its_output() {
    on_every_backend(async || {
        let (tell, told) = futures_channel::oneshot::channel();
        let raced = job(async |_, cancel| {
            let mut wait = pin!(cancellable("message", told));
            assert!(poll_once(wait.as_mut()).await.is_pending());
            cancel();
            tell.send(7).unwrap();
            Ok(wait.await?)
        });
        assert_eq!(raced.await.unwrap(), Ok(7));
    });
}

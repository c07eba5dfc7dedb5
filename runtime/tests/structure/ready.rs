//! A child that reports "ready" before its parent goes on.

use crate::{Log, fail, forever, turns};
use ringfence::sync::OneshotSender;
use ringfence::{Reason, scope};
use ringfence_net::{TcpListener, TcpStream};
use ringfence_testkit::{ANY_PORT, SHORT, on_every_backend};
use std::io;

#[test]
fn the_parent_goes_on_once_the_child_listens() {
    on_every_backend(async || {
        let all = scope("all").fail_fast(async |s| -> io::Result<_> {
            let server = s.spawn_ready("server", async |ready| {
                turns(5).await?;
                let listener = TcpListener::bind(ANY_PORT)?;
                ready.send(listener.local_addr()?)?;
                Ok(listener.accept().await?.1)
            });
            let (address, server) = server.await?;
            assert!(!server.is_finished());
            let client = TcpStream::connect(address).await?;
            Ok((server.await?, client.local_addr()?))
        });
        let (seen, actual) = all.await.unwrap();
        assert_eq!(seen, actual);
    });
}

#[test]
fn a_failure_to_start_is_the_only_failure() {
    on_every_backend(async || {
        let log = Log::default();
        let all = scope("all").fail_fast(async |s| {
            let child = async |ready: OneshotSender<()>| {
                drop(ready);
                turns(3).await?;
                fail::<()>("no port")
            };
            s.spawn_ready("server", child).await?;
            log.push("went on");
            Ok(())
        });
        assert_eq!(all.await.unwrap_err().to_string(), "`server` failed: no port");
        assert!(log.take().is_empty());
    });
}

#[test]
fn a_child_that_ends_or_hangs_without_reporting_is_not_ready() {
    on_every_backend(async || {
        let ended = scope("all").fail_fast(async |s| -> io::Result<_> {
            Ok(s.spawn_ready("mute", async |_: OneshotSender<()>| Ok(())).await.unwrap_err())
        });
        let cancelled = ended.await.unwrap();
        assert_eq!((cancelled.reason(), cancelled.scope()), (Reason::Failure, "mute"));

        let hung = scope("all").timeout(SHORT).fail_fast(async |s| {
            s.spawn_ready("slow", async |_ready: OneshotSender<()>| forever::<()>().await).await?;
            Ok(())
        });
        assert_eq!(hung.await.unwrap_err().to_string(), "`all` ran out of time");
    });
}

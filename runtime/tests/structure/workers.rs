//! A fixed worker group over a bounded queue.

use crate::{Gauge, Log, fail, turns};
use ringfence::sync::channel;
use ringfence::{Reason, scope};
use ringfence_testkit::{SHORT, on_every_backend};
use std::cell::Cell;
use std::io;

#[test]
fn workers_bound_what_runs_and_what_is_taken_on() {
    on_every_backend(async || {
        let ((sender, queue), busy, done) = (channel(2), Gauge::default(), &Cell::new(0));
        let all = scope("all").fail_fast(async |s| -> io::Result<_> {
            let producer = s.spawn("producer", async move {
                let mut backlog = 0;
                for sent in 1..=100 {
                    sender.send(()).await?;
                    backlog = backlog.max(sent - done.get());
                }
                Ok(backlog)
            });
            let work = async |()| -> io::Result<()> {
                let _busy = busy.enter();
                turns(5).await?;
                done.update(|done| done + 1);
                Ok(())
            };
            scope("group").workers(3, &queue, work).await?;
            Ok(producer.await?)
        });
        assert_eq!((all.await.unwrap(), busy.peak.get(), done.get()), (3 + 2, 3, 100));
    });
}

#[test]
fn a_failure_stops_the_group_and_leaves_the_rest_queued() {
    on_every_backend(async || {
        let ((sender, queue), log) = (channel(4), Log::default());
        ["slow", "bad", "a", "b"].into_iter().for_each(|job| sender.try_send(job).unwrap());
        let work = async |job| if job == "bad" { fail(job) } else { log.hang(job).await };
        let error = scope("group").workers(2, &queue, work).await.unwrap_err();
        assert_eq!(error.to_string(), "`worker` failed: bad");
        assert_eq!(log.take(), ["slow stopped"]);
        assert_eq!((queue.try_recv(), queue.try_recv()), (Some("a"), Some("b")));
    });
}

#[test]
fn idle_workers_that_are_cancelled_do_not_claim_success() {
    on_every_backend(async || {
        let (_sender, queue) = channel(1);
        let group = scope("group").timeout(SHORT).workers(2, &queue, async |()| turns(1).await);
        assert_eq!(group.await.unwrap_err().cancelled().unwrap().reason(), Reason::Deadline);
    });
}

//! `quorum` and `race`.

use crate::{Log, fail, forever, ms, on_virtual_clock, panic_of, turns};
use ringfence::sync::Event;
use ringfence::time::{now, sleep};
use ringfence::{CancelHandle, QuorumError, Reason, scope};
use ringfence_testkit::{LONG, SHORT, on_every_backend, pair};
use std::cell::RefCell;
use std::io;
use std::time::Duration;

/// A job that does what its name says.
async fn act(log: &Log, name: &'static str) -> io::Result<&'static str> {
    log.push(name);
    if name == "hang" {
        return log.hang(name).await;
    }
    turns(2).await?;
    match name.split(' ').next() {
        Some("win") => Ok(name),
        Some("fail") => fail(name),
        _ => panic!("bug"),
    }
}

fn failures(error: &QuorumError<io::Error>) -> Vec<String> {
    let QuorumError::NotReached(error) = error else { panic!("{error}") };
    error.failures().iter().map(|failure| failure.error().unwrap().to_string()).collect()
}

#[test]
fn the_nth_success_cancels_and_joins_the_rest() {
    on_every_backend(async || {
        let log = Log::default();
        let jobs = ["hang", "fail", "win a", "win b"].map(|name| act(&log, name));
        let mut values = scope("votes").quorum(2, jobs).await.unwrap();
        values.sort();
        assert_eq!(values, ["win a", "win b"]);
        assert_eq!(log.take().last().unwrap(), "hang stopped");
    });
}

#[test]
fn successes_in_the_same_turn_do_not_exceed_the_quorum() {
    on_every_backend(async || {
        let jobs = (0..5).map(async |id| io::Result::Ok(id));
        assert_eq!(scope("votes").quorum(2, jobs).await.unwrap().len(), 2);
    });
}

#[test]
fn it_fails_as_soon_as_n_is_out_of_reach_with_every_failure() {
    on_every_backend(async || {
        let log = Log::default();
        let jobs = ["hang", "fail", "win", "fail"].map(|name| act(&log, name));
        let error = scope("votes").quorum(3, jobs).await.unwrap_err();
        assert_eq!(failures(&error), ["fail", "fail"]);
        assert_eq!(error.to_string(), "`job` failed: fail (and 1 more failure)");
        assert_eq!(log.take().last().unwrap(), "hang stopped");
    });
}

#[test]
fn an_impossible_n_is_refused_before_any_job_starts() {
    on_every_backend(async || {
        let log = Log::default();
        for (needed, jobs, message) in [
            (3, 2, "a quorum of 3 out of 2 is impossible: ask for 1 to 2"),
            (0, 2, "a quorum of 0 out of 2 is impossible: ask for 1 to 2"),
            (1, 0, "a quorum has no jobs: give it some"),
        ] {
            let quorum = scope("votes").quorum(needed, (0..jobs).map(|_| act(&log, "win")));
            let error = io::Error::from(quorum.await.unwrap_err());
            assert_eq!((error.kind(), &*error.to_string()), (io::ErrorKind::InvalidInput, message));
        }
        assert!(log.take().is_empty());
    });
}

#[test]
fn a_cancellation_is_the_first_cause_and_keeps_the_failures_so_far() {
    on_every_backend(async || {
        let handle = CancelHandle::new();
        let job = async |index| match index {
            0 => fail("refused"),
            _ => {
                handle.cancel_with(Reason::Deadline);
                forever().await.or(Ok("half an answer"))
            }
        };
        let race = scope("race").cancel_on(&handle).stagger(Duration::MAX).race((0..3).map(job));
        let error = race.await.unwrap_err();
        assert_eq!(failures(&error), ["refused"]);
        assert_eq!(io::Error::from(error).kind(), io::ErrorKind::TimedOut);
    });
}

#[test]
fn a_panic_is_not_outvoted() {
    on_every_backend(async || {
        let log = Log::default();
        let race = scope("race").race(["hang", "panic"].map(|name| act(&log, name)));
        assert_eq!(panic_of(race).await, "bug");
        assert_eq!(log.take().last().unwrap(), "hang stopped");
    });
}

#[test]
fn a_failure_starts_the_next_job_at_once_and_a_win_starts_no_more() {
    on_every_backend(async || {
        let log = Log::default();
        let jobs = || ["fail a", "fail b", "win", "spare"].map(|name| act(&log, name));
        for race in [scope("race").stagger(Duration::MAX), scope("race").limit(1).loser_grace(LONG)]
        {
            assert_eq!(race.race(jobs()).await.unwrap(), "win");
            assert_eq!(log.take(), ["fail a", "fail b", "win"]);
        }
    });
}

#[test]
fn a_stalled_job_is_hedged() {
    on_every_backend(async || {
        let log = Log::default();
        let (jobs, started) = (["hang", "win"].map(|name| act(&log, name)), now());
        assert_eq!(scope("race").stagger(SHORT).race(jobs).await.unwrap(), "win");
        assert!(now() - started >= SHORT);
        assert_eq!(log.take().last().unwrap(), "hang stopped");
    });
}

#[test]
fn staggered_starts_follow_the_clock_and_the_failures() {
    on_virtual_clock(async || {
        let (starts, began) = (RefCell::new(Vec::new()), now());
        let job = async |(millis, succeeds)| {
            starts.borrow_mut().push((now() - began).as_secs());
            sleep(ms(millis)).await?;
            if succeeds { Ok(millis) } else { fail("down") }
        };
        let stalled = (1_000_000, true);
        let jobs = [stalled, stalled, (3000, false), (11_000, true), (2000, true), stalled];
        let quorum = scope("votes").stagger(ms(10_000)).quorum(2, jobs.map(job));
        assert_eq!(quorum.await.unwrap(), [11_000, 2000]);
        assert_eq!(starts.take(), [0, 0, 10, 13, 23]);
    });
}

#[test]
fn a_loser_with_grace_reads_its_reply_and_its_connection_stays_fit() {
    on_every_backend(async || {
        for (grace, interrupted) in [(Duration::MAX, false), (Duration::ZERO, true)] {
            let ((client, server), asked, won) = (pair().await, Event::new(), Event::new());
            let all = scope("all").fail_fast(async |s| -> io::Result<_> {
                s.spawn("replica", async {
                    won.wait().await?;
                    turns(5).await?;
                    server.send_all(&b"late"[..]).await
                });
                let job = async |fast| -> io::Result<_> {
                    if fast {
                        asked.wait().await?;
                        won.set();
                    } else {
                        asked.set();
                        client.read_exact(s.pool(), 4).await?;
                    }
                    Ok(fast)
                };
                Ok(scope("race").loser_grace(grace).race([false, true].map(job)).await?)
            });
            assert!(all.await.unwrap());
            assert_eq!(client.was_interrupted(), interrupted);
        }
    });
}

#[test]
fn the_grace_is_bounded() {
    on_every_backend(async || {
        let (log, started) = (Log::default(), now());
        let jobs = ["hang", "win"].map(|name| act(&log, name));
        assert_eq!(scope("race").loser_grace(SHORT).race(jobs).await.unwrap(), "win");
        assert!(now() - started >= SHORT);
        assert_eq!(log.take().last().unwrap(), "hang stopped");
    });
}

#[test]
fn the_grace_ends_before_the_deadline_can_take_the_result() {
    on_virtual_clock(async || {
        let (log, started) = (Log::default(), now());
        let jobs = ["hang", "win"].map(|name| act(&log, name));
        let race = scope("race").timeout(ms(10_000)).loser_grace(LONG).race(jobs);
        assert_eq!(race.await.unwrap(), "win");
        assert_eq!((now() - started).as_secs(), 5);
    });
}

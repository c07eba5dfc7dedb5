//! What a failing seed prints, and the check that a seed replays.

use crate::*;
use ringfence::fs::{self, File};
use ringfence::sim::{Disk, FaultKind, Faults};
use std::process::Command;
use std::{env, thread};

const CHILD: &str = "RINGFENCE_TEST_FAILING";

/// Runs the calling test again in a process of its own, and returns what that prints.
fn stderr_of_child(variables: &str) -> String {
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    child.env(CHILD, "1").env("RUST_BACKTRACE", "0").env_remove("RINGFENCE_SEED");
    child.envs(variables.split_whitespace().map(|it| it.split_once('=').unwrap()));
    String::from_utf8(child.output().unwrap().stderr).unwrap()
}

/// It fails if both hosts have been restarted, and so needs exactly two faults.
async fn fails_if_both_restart() {
    let starts = ["a", "b"].map(|name| {
        let [log, theirs] = Log::new();
        sim::host(name).start(async move || {
            theirs.push(());
            sim::note("is ready\nand more");
            serve_echo().await
        });
        log
    });
    let kinds = [FaultKind::Crash, FaultKind::Partition, FaultKind::Pause];
    Faults::new().only(&kinds).at_most(30).inject(SECOND);
    sleep(2 * SECOND).await.unwrap();
    TcpStream::connect("a:7").await.unwrap();
    assert!(starts.iter().any(|log| log.take().len() == 1), "both restarted");
}

#[test]
fn a_failure_is_shrunk_to_the_faults_that_it_needs_and_can_be_replayed_with_those() {
    if env::var_os(CHILD).is_some() {
        return sim::run(0..100, fails_if_both_restart);
    }
    let text = stderr_of_child("");
    assert_eq!(text.matches("both restarted").count(), 1, "{text}");
    let (chosen, rest) = text.split_once("at the same place with 2 of them: ").expect(&text);
    assert!(chosen.contains("   3. at "), "{text}");
    let (variables, timeline) = rest.split_once('\n').unwrap();
    let begun = Vec::from_iter(timeline.lines().filter(|line| line.contains("fault begins")));
    assert!(begun.len() == 2 && begun.iter().all(|line| line.contains("crash of")), "{text}");
    for step in ["a     loses power", "b     is ready and more", "test  connects to 10.77.0.2:7"] {
        assert!(timeline.contains(step), "{text}");
    }
    let replayed = stderr_of_child(variables);
    assert!(begun.iter().all(|line| replayed.contains(line)), "{replayed}");
    assert_eq!(replayed.matches("fault begins").count(), 2, "{replayed}");
    assert!(stderr_of_child("RINGFENCE_FAULTS=1").contains("set RINGFENCE_SEED too"));
    assert!(stderr_of_child("RINGFENCE_SEED=1 RINGFENCE_FAULTS=x").contains("such as 2,5"));
}

#[test]
fn a_long_timeline_keeps_its_first_notes_and_its_last() {
    if env::var_os(CHILD).is_some() {
        return sim::run([0], async || {
            (0..1000).for_each(|number| sim::note(format_args!("note {number}.")));
            panic!("failed");
        });
    }
    let text = stderr_of_child("");
    assert!(["note 0.", "left out", "note 999."].iter().all(|it| text.contains(it)), "{text}");
    assert_eq!(text.matches("note ").count(), 99);
}

#[test]
fn a_test_that_gives_up_on_a_host_prints_what_that_waits_for() {
    if env::var_os(CHILD).is_some() {
        return sim::run([0], async || {
            let host = sim::host("a").start(wait_for_ever);
            ringfence::time::timeout(HOUR, host.wait()).await.unwrap();
        });
    }
    let text = stderr_of_child("");
    assert!(text.contains("at its end:\non the host `a`:\n  /service/wor ker/event\n"), "{text}");
}

#[test]
fn a_run_that_goes_on_and_on_says_once_what_waits() {
    if env::var_os(CHILD).is_some() {
        return sim::run([9], async || {
            sim::host("a").start(wait_for_ever);
            thread::sleep(5 * SECOND);
            for _ in 0..1000 {
                sleep(HOUR).await.unwrap();
            }
        });
    }
    let text = stderr_of_child("");
    assert_eq!(text.matches("seed 9 is still running").count(), 1, "{text}");
    assert!(text.contains("  /sleep\non the host `a`:\n  /service/wor ker/event\n"), "{text}");
}

#[test]
fn the_timeline_names_the_files_that_lose_bytes_to_a_failed_sync() {
    let write = async || {
        for name in ["/lost", "/rewritten", "/unchanged", "/truncated"] {
            let file = File::create(name).await?;
            file.write_all_at(vec![1; 1 << 16], 0).await?;
            file.sync_data().await?;
            let bytes = vec![if name == "/unchanged" { 1 } else { 2 }; 1 << 15];
            file.write_all_at(bytes.clone(), 1 << 15).await?;
            sim::this_host().set_disk(Disk::new().sync_errors(1.0));
            file.sync_data().await.unwrap_err();
            sim::this_host().set_disk(Disk::new());
            match name {
                "/rewritten" => file.write_all_at(bytes, 1 << 15).await?,
                "/truncated" => file.set_len(1 << 15).await?,
                _ => {}
            }
            file.sync_data().await?;
        }
        fs::sync_dir("/").await
    };
    if env::var_os(CHILD).is_some() {
        return sim::run([0], async || {
            let host = sim::host("a").start(write);
            host.wait().await.unwrap();
            host.crash();
            host.crash();
            panic!("failed");
        });
    }
    let text = stderr_of_child("");
    assert_eq!(text.matches("failed sync").count(), 1, "{text}");
    let line = "a     loses what a failed sync missed in /lost, from the sector at byte ";
    let at: u32 = text.split_once(line).expect(&text).1.lines().next().unwrap().parse().unwrap();
    assert!((1 << 15..1 << 16).contains(&at), "{text}");
}

/// From its second call on, it sends one more datagram.
async fn remembers(calls: &mut u32) {
    let socket = ringfence_net::UdpSocket::bind(([0; 4], 0).into()).unwrap();
    *calls += 1;
    for len in 1..=2 + usize::from(*calls > 1) {
        socket.send_to(vec![0; len], ([10, 0, 0, 1], 9).into()).await.unwrap();
    }
}

#[test]
fn the_replay_check_names_the_first_step_that_differs() {
    let mut calls = 0;
    if env::var_os(CHILD).is_some() {
        return sim::run([7], async || remembers(&mut calls).await);
    }
    let text = panic_of(|| sim::check_replay([7], async || remembers(&mut calls).await));
    let (shared, second) = text.split_once("the second run has").unwrap();
    assert!(shared.starts_with("two runs of seed 7 differ at step 5"), "{text}");
    assert!(second.contains("sends a datagram to 10.0.0.1:9: 3 bytes"), "{text}");
    assert!(stderr_of_child("RINGFENCE_CHECK_REPLAY=1").contains("two runs of seed 7 differ"));
    assert!(!stderr_of_child("").contains("differ"));
}

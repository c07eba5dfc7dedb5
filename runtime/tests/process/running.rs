//! Children that end by themselves.

use crate::{has_exited, is_reaped, sh};
use ringfence::process::Command;
use ringfence::time::timeout;
use ringfence::{Cores, scope};
use ringfence_testkit::*;
use std::io::{self, ErrorKind};
use std::process::Stdio;
use std::{fs, thread};

#[test]
fn the_builder_calls_reach_the_child_and_a_command_can_run_again() {
    on_real_backends(async || {
        let mut command = sh(r#"echo "$1|$A$B|$PWD"; echo oops >&2; cat; exit 3"#);
        command
            .args(["sh", "a b; $c"])
            .envs([("A", "1"), ("B", "2")])
            .env_remove("B")
            .current_dir("/");
        for _ in 0..2 {
            let output = command.output().await.unwrap();
            assert_eq!(output.status.code(), Some(3));
            assert_eq!((&*output.stdout, &*output.stderr), (&b"a b; $c|1|/\n"[..], &b"oops\n"[..]));
        }
        assert_eq!(command.stderr(Stdio::null()).output().await.unwrap().stderr, b"");
        assert_eq!(sh("cat; exit 4").stdin(Stdio::piped()).status().await.unwrap().code(), Some(4));
    });
}

#[test]
fn both_outputs_are_collected_whichever_fills_first_and_whoever_writes_last() {
    on_real_backends(async || {
        let script = "head -c 3000000 /dev/zero >&2; head -c 2000000 /dev/zero &";
        let output = sh(script).output().await.unwrap();
        assert_eq!((output.stdout.len(), output.stderr.len()), (2_000_000, 3_000_000));
    });
}

#[test]
fn endless_output_is_refused_at_the_limit() {
    on_real_backends(async || {
        for script in ["yes", "yes >&2"] {
            let error = sh(script).output_limit(100_000).output().await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::QuotaExceeded, "{error}");
        }
        assert_eq!(sh("printf abc").output_limit(3).output().await.unwrap().stdout, b"abc");
    });
}

#[test]
fn a_program_that_cannot_start_is_named() {
    on_real_backends(async || {
        let error = Command::new("no-such-program").status().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.to_string().starts_with("cannot start \"no-such-program\": "), "{error}");
        let spawning = scope("s").fail_fast(async |s| {
            io::Result::Ok(sh("").current_dir("/no/such/dir").spawn(s).unwrap_err().to_string())
        });
        assert!(spawning.await.unwrap().contains("/no/such/dir"));
    });
    on_virtual_clock(async || {
        assert_eq!(sh("").status().await.unwrap_err().kind(), ErrorKind::Unsupported);
    });
}

#[test]
fn a_spawned_child_talks_through_pipes_and_outlives_a_timeout_of_its_wait() {
    on_real_backends(async || {
        let talk = scope("talk").fail_fast(async |s| -> io::Result<_> {
            let mut cat =
                Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn(s)?;
            let stdin = cat.stdin.take().unwrap();
            assert_eq!(timeout(SHORT, cat.wait()).await.unwrap_err().kind(), ErrorKind::TimedOut);
            stdin.send_all("x").await?;
            assert_eq!(&*cat.stdout.as_ref().unwrap().recv(s.pool()).await?.unwrap(), b"x");
            assert_eq!(cat.try_wait()?, None);
            stdin.send_all("rest").await?;
            drop(stdin);
            cat.wait_with_output().await
        });
        let output = talk.await.unwrap();
        assert!(output.status.success() && output.stdout == b"rest");
    });
}

#[test]
fn a_scope_waits_for_a_child_that_nobody_awaits_even_under_a_limit() {
    on_real_backends(async || {
        let dir = scratch();
        let file = dir.join("done");
        let limited = scope("limited").limit(1).fail_fast(async |s| {
            let task = s.spawn("task", async {
                assert!(sh("").spawn(s)?.wait().await?.success());
                let mut command = sh(r#"cat; echo done > "$FILE"; exit 1"#);
                io::Result::Ok(command.env("FILE", &file).stdin(Stdio::piped()).spawn(s)?.id())
            });
            Ok(task.await?)
        });
        assert!(is_reaped(limited.await.unwrap()));
        assert_eq!(fs::read(&file).unwrap(), b"done\n");
    });
}

#[test]
fn what_a_child_leaves_running_is_stopped_and_its_own_status_stands() {
    on_real_backends(async || {
        let output = sh("sleep 600 >/dev/null 2>&1 & printf $!").output().await.unwrap();
        assert!(output.status.success());
        assert!(has_exited(String::from_utf8(output.stdout).unwrap().parse().unwrap()));
    });
}

#[test]
fn children_take_no_thread_and_leave_no_descriptor() {
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    in_own_process(|| {
        on_real_backends(async || {
            let before = (threads(), open_descriptors());
            let many = scope("many").fail_fast(async |s| {
                for _ in 0..20 {
                    Command::new("sleep").arg("600").stdout(Stdio::piped()).spawn_background(s)?;
                }
                settle().await?;
                io::Result::Ok(threads())
            });
            assert_eq!((many.await.unwrap(), open_descriptors()), before);
        });
    });
}

#[test]
fn a_child_does_not_share_the_pin_of_its_core() {
    let allowed = thread::available_parallelism().unwrap().get();
    let counted =
        Cores::new().count(1).pin(true).run(async |_| Command::new("nproc").output().await);
    let count: usize = str::from_utf8(&counted.unwrap()[0].stdout).unwrap().trim().parse().unwrap();
    assert!(count >= allowed, "{count} of {allowed} CPUs");
}

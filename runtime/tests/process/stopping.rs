//! Children that are cancelled.

use crate::{has_exited, is_reaped, sh};
use ringfence::process::Command;
use ringfence::time::{now, timeout, within};
use ringfence::{CancelHandle, Cancelled, Runtime, scope, select};
use ringfence_testkit::*;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

/// The end of a script that has started a grandchild: it writes both ids, and waits.
const READY: &str = r#"echo $$ $! > "$DIR/new"; mv "$DIR/new" "$DIR/ids"; wait"#;

/// A shell with a child of its own, and a folder for them to write in.
struct Family {
    dir: Scratch,
}

impl Family {
    fn new(script: &str) -> (Family, Command) {
        let (dir, mut command) = (scratch(), sh(&script.replace("READY", READY)));
        command.env("DIR", dir.join(".")).grace(LONG * 10);
        (Family { dir }, command)
    }

    async fn ids(&self) -> [u32; 2] {
        wait_until(|| self.dir.join("ids").exists()).await;
        let ids = fs::read_to_string(self.dir.join("ids")).unwrap();
        Vec::from_iter(ids.split_whitespace().map(|id| id.parse().unwrap())).try_into().unwrap()
    }

    /// Runs `command` in each way, cancels it once it is ready, and checks that nothing is left.
    async fn cancel(&self, command: &mut Command, check: impl Fn(Duration)) {
        for way in ["status", "output", "spawn"] {
            let (handle, mut ready) = (CancelHandle::new(), None);
            let running = scope("run").cancel_on(&handle).fail_fast(async |s| {
                match way {
                    "status" => drop(s.spawn("status", command.status())),
                    "output" => drop(s.spawn("output", command.output())),
                    _ => drop(command.spawn(s)?),
                }
                ready = Some((self.ids().await, now()));
                handle.cancel();
                Ok(())
            });
            let error = running.await.unwrap_err();
            assert!(error.cancelled().is_some() && error.failures().is_empty(), "{way}: {error}");
            let ([child, grandchild], cancelled_at) = ready.unwrap();
            assert!(is_reaped(child) && has_exited(grandchild), "{way}");
            check(now() - cancelled_at);
            fs::remove_file(self.dir.join("ids")).unwrap();
        }
    }
}

#[test]
fn a_cancel_ends_the_child_and_its_children_without_waiting_out_the_grace() {
    on_real_backends(async || {
        let (family, mut command) = Family::new("sleep 600 & READY");
        family.cancel(&mut command, |took| assert!(took < LONG)).await;
    });
}

#[test]
fn a_grandchild_gets_to_clean_up_after_the_child_has_gone() {
    // It is ready once its trap is set. The trap waits until its parent has been reaped.
    let script = r#"sh -c '
        trap "while kill -0 $PPID; do sleep 0.01; done 2>/dev/null; : > \"$DIR/clean\"; exit" TERM
        echo $PPID $$ > "$DIR/new"; mv "$DIR/new" "$DIR/ids"
        while :; do sleep 0.01; done' 2>/dev/null & wait"#;
    on_real_backends(async || {
        let (family, mut command) = Family::new(script);
        family.cancel(&mut command, |_| fs::remove_file(family.dir.join("clean")).unwrap()).await;
    });
}

#[test]
fn what_ignores_sigterm_is_killed_after_the_grace() {
    on_real_backends(async || {
        for script in
            ["trap '' TERM; sleep 600 & READY", "trap '' TERM; sleep 600 & trap - TERM; READY"]
        {
            let (family, mut command) = Family::new(script);
            family.cancel(command.grace(SHORT * 4), |took| assert!(took >= SHORT * 4)).await;
        }
    });
}

#[test]
fn a_deadline_and_a_lost_select_stop_it_too() {
    on_real_backends(async || {
        let error = timeout(SHORT, sh("sleep 600").output()).await.unwrap_err();
        assert!(error.kind() == io::ErrorKind::TimedOut && Cancelled::from_io(&error).is_some());

        let (family, mut command) = Family::new("sleep 600 & READY");
        let ids = select! { _ = command.status() => unreachable!(), ids = family.ids() => ids };
        assert!(is_reaped(ids.unwrap()[0]) && has_exited(ids.unwrap()[1]));
    });
}

#[test]
fn a_cancelled_or_closed_scope_starts_nothing() {
    on_real_backends(async || {
        let (family, mut command) = Family::new(r#": > "$DIR/ran""#);
        let handle = CancelHandle::new();
        let cancelled = scope("cancelled").cancel_on(&handle).fail_fast(async |s| {
            handle.cancel();
            ringfence::task::check_cancelled().unwrap_err();
            let errors = [
                command.status().await.err(),
                command.output().await.err(),
                command.spawn(s).err(),
            ];
            assert!(errors.iter().all(|it| it.as_ref().and_then(Cancelled::from_io).is_some()));
            s.defer("late", LONG, async {
                command.spawn(s).unwrap_err();
                Ok(())
            });
            io::Result::Ok(())
        });
        cancelled.await.unwrap_err();
        assert!(!family.dir.join("ran").exists());
    });
}

#[test]
fn terminate_and_kill_give_a_status_and_fail_nothing() {
    on_real_backends(async || {
        let stopped = scope("stopped").fail_fast(async |s| {
            let mut nap = Command::new("sleep");
            let (mut one, mut other) = (nap.arg("600").spawn(s)?, nap.spawn(s)?);
            one.terminate();
            other.kill();
            let statuses = [one.wait().await?, other.wait().await?, other.wait().await?];
            other.kill();
            io::Result::Ok((statuses.map(|status| status.signal()), nap.spawn_background(s)?.id()))
        });
        let (signals, helper) = stopped.await.unwrap();
        assert_eq!(signals, [libc::SIGTERM, libc::SIGKILL, libc::SIGKILL].map(Some));
        assert!(is_reaped(helper));
    });
}

#[test]
fn a_dropped_future_kills_the_group_and_leaves_no_zombie() {
    on_real_backends(async || {
        let (family, mut command) = Family::new("trap '' TERM; sleep 600 & READY");
        let mut status = Box::pin(command.status());
        assert!(poll_once(status.as_mut()).await.is_pending());
        let [child, grandchild] = family.ids().await;
        drop(status);
        wait_until(|| is_reaped(child) && has_exited(grandchild)).await;
        settle().await.unwrap();
    });
}

/// As the first process of a container does.
#[test]
fn a_process_that_inherits_orphans_reaps_them() {
    in_own_process(|| {
        nix::sys::prctl::set_child_subreaper(true).unwrap();
        on_real_backends(async || {
            let (family, mut command) = Family::new("sleep 600 & READY");
            let ids = select! { _ = command.status() => unreachable!(), ids = family.ids() => ids };
            assert!(ids.unwrap().into_iter().all(is_reaped));
        });
    });
}

#[test]
fn a_child_does_not_outlive_a_parent_that_is_killed() {
    in_own_process(|| {
        let (family, mut command) =
            Family::new(r#"echo $$ $$ > "$DIR/new"; mv "$DIR/new" "$DIR/ids"; exec sleep 60"#);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let parent = fork(|| drop(Runtime::new().unwrap().block_on(command.status())));
        Runtime::new().unwrap().block_on(async {
            let [child, _] = family.ids().await;
            parent.kill();
            within(LONG / 2, wait_until(|| has_exited(child))).await.unwrap();
        });
    });
}

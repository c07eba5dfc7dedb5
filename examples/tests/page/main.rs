//! The `page` binary, run as a user runs it.

use ringfence::{Driver, Runtime};
use ringfence_testkit::skip;
use std::process::{Command, Output};

const NOTHING_LEFT: &str = "left: 0 tasks, 0 kernel operations, 0 buffers";

fn page(flags: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_page")).args(flags.split(' ')).output().unwrap()
}

/// Runs it on each driver, checks its status and last line, and gives `check` the lines above the
/// timeline.
fn on_each_driver(flags: &str, status: i32, check: impl Fn(&[&str])) {
    for driver in [Driver::Auto, Driver::IoUring, Driver::Epoll] {
        if let Err(refusal) = Runtime::builder().driver(driver).build() {
            skip(&refusal.to_string());
            continue;
        }
        let output = page(&format!("{flags} --driver {driver}"));
        println!("on {driver}: {output:?}");
        let stdout = String::from_utf8(output.stdout).unwrap();
        let mut lines = Vec::from_iter(stdout.lines());
        assert_eq!((output.status.code(), lines.pop()), (Some(status), Some(NOTHING_LEFT)));
        // A page that fails has not read the error of its optional call, so that is reported.
        let is_unread = |line: &str| status == 1 && line.contains("`page/recommendations` failed");
        assert!(String::from_utf8(output.stderr).unwrap().lines().all(is_unread));
        check(lines.split(|line| line.is_empty()).next().unwrap());
    }
}

fn assert_no_page(line: &str, cause: &str) {
    assert!(line.starts_with("no page after ") && line.ends_with(cause), "{line}");
}

#[test]
fn it_builds_a_page() {
    on_each_driver("--timeout 60s", 0, |lines| {
        assert!(lines[0].starts_with("page in "));
        assert_eq!(
            lines[1..],
            [
                "  profile: user 42",
                "  orders: 2 posts, 1 gate",
                "  recommendations: a longer fence"
            ]
        );
    });
}

#[test]
fn silent_recommendations_degrade_the_page() {
    on_each_driver("--timeout 4s --degrade", 0, |lines| {
        assert_eq!(lines[3], "  recommendations: left out (timed out)");
    });
}

#[test]
fn a_failure_is_the_one_error() {
    on_each_driver("--timeout 60s --fault fail", 1, |lines| {
        assert_no_page(lines[0], "ms: `orders` failed: the database is down");
    });
}

#[test]
fn a_hang_ends_at_the_default_budget() {
    on_each_driver("--fault hang", 1, |lines| {
        assert_no_page(lines[0], "ms: `page` ran out of time");
        assert!(lines[0].split(' ').nth(3).unwrap().parse::<u64>().unwrap() >= 200);
    });
}

#[test]
fn a_cancel_is_no_page() {
    on_each_driver("--timeout 60s --fault cancel", 1, |lines| {
        assert_no_page(lines[0], "ms: `page` was cancelled on request");
        assert!(lines[1].contains("cancelled and joined") && lines[1].contains("orders"));
    });
}

#[test]
fn the_least_budget_is_no_page_and_a_huge_one_is_no_limit() {
    on_each_driver("--timeout 1ns", 1, |lines| assert_no_page(lines[0], "ran out of time"));
    on_each_driver("--timeout 100000years", 0, |lines| assert_eq!(lines.len(), 4));
}

#[test]
fn bad_flags_exit_with_2_and_are_named() {
    for flags in
        ["--timeout=0s", "--timeout=-1s", "--timeout=soon", "--fault=x", "--driver=x", "--x"]
    {
        let output = page(flags);
        assert_eq!((output.status.code(), &*output.stdout), (Some(2), &b""[..]), "{flags}");
        let flag = flags.split('=').next().unwrap();
        assert!(String::from_utf8(output.stderr).unwrap().contains(flag), "{flags}");
    }
}

#[test]
fn the_timeline_shows_the_cancel_and_the_trace_has_every_task() {
    let dir = ringfence_testkit::scratch();
    let file = dir.join("trace.json");
    let output = page(&format!("--timeout 60s --fault cancel --trace {}", file.display()));
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(
        stdout.lines().any(|line| line.starts_with("  orders ")
            && line.contains('x')
            && line.ends_with("(request)")),
        "{stdout}"
    );

    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    for name in ["page", "profile", "orders", "recommendations", "stopping"] {
        assert!(events.iter().any(|event| event["ph"] == "X" && event["name"] == name), "{name}");
    }
    assert_eq!(
        page(&format!("--trace {}", dir.join("no/such/file").display())).status.code(),
        Some(2)
    );
}

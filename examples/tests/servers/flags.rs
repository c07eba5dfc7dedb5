use crate::process::{ECHO, PROXY, Process, on_each_driver};
use ringfence::Cores;
use ringfence_testkit::{scratch, skip};
use std::fs;
use std::process::Command;

/// The exit code, and the first line on stderr, of a server that must not start.
fn refusal(binary: &str, flags: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new("timeout");
    command.args(["60", binary]).args(flags);
    for (flag, value) in [("--listen", "127.0.0.1:0"), ("--upstream", "127.0.0.1:1")] {
        if !flags.contains(&flag) && (flag == "--listen" || binary == PROXY) {
            command.args([flag, value]);
        }
    }
    let output = command.output().unwrap();
    assert!(output.stdout.is_empty(), "{flags:?} started it");
    let message = String::from_utf8(output.stderr).unwrap();
    (output.status.code(), message.lines().next().unwrap().to_owned())
}

#[test]
fn a_bad_value_exits_with_2_and_names_its_flag() {
    let times: &[&str] = &["0s", "0", "-1s", "NaN", "inf", "5", "", "99999999999999999999y"];
    let too_many = (Cores::allowed() + 1).to_string();
    let bad: [(_, _, &[&str]); 10] = [
        (ECHO, "--idle-timeout", times),
        (ECHO, "--grace", times),
        (ECHO, "--spin", times),
        (ECHO, "--spin", &["2s"]),
        (ECHO, "--cores", &["0", "-1", "two", &too_many]),
        (ECHO, "--max-connections", &["0", "-1", "1.5"]),
        (ECHO, "--listen", &["7000", "127.0.0.1", "127.0.0.1:65536", "-1"]),
        (ECHO, "--driver", &["kqueue", ""]),
        (PROXY, "--connect-timeout", times),
        (PROXY, "--upstream", &["localhost", ":80", "localhost:0", "::1:80", "a b:80", "-x:80"]),
    ];
    for (binary, flag, values) in bad {
        for value in values {
            let (code, message) = refusal(binary, &[flag, value]);
            assert!(code == Some(2) && message.contains(flag), "{flag} {value}: {message}");
        }
    }
}

#[test]
fn a_port_in_use_is_refused_and_not_shared() {
    on_each_driver(|driver| {
        let first = Process::start(ECHO, driver, "");
        let (code, message) = refusal(ECHO, &["--listen", &first.addr.to_string()]);
        assert!(code == Some(1) && message.contains("--listen") && message.contains("in use"));
    });
}

#[test]
fn a_server_whose_cores_cannot_start_never_says_that_it_listens() {
    // On a thread of its own, which the filter ends with.
    let refused = std::thread::spawn(|| {
        ringfence_testkit::refuse_io_uring().unwrap();
        refusal(ECHO, &["--driver", "io-uring"])
    });
    let (code, message) = refused.join().unwrap();
    assert!(code == Some(1) && message.contains("io_uring"), "{message}");
}

#[test]
fn without_pinning_there_may_be_more_cores_than_cpus() {
    on_each_driver(|driver| {
        let count = Cores::allowed() + 1;
        let echo = Process::start(ECHO, driver, &format!("--no-pin --cores {count} --spin 50us"));
        echo.served();
        assert_eq!(echo.cores().len(), count);
    });
}

/// The line of a `status` file in `/proc` that lists the allowed CPUs.
fn cpus(status: &str) -> String {
    let status = fs::read_to_string(status).unwrap();
    status.lines().find(|line| line.starts_with("Cpus_allowed_list:")).unwrap().to_owned()
}

#[test]
fn the_cores_are_pinned_except_under_a_quota() {
    // A quota of one CPU, in both versions of cgroups, on files that only this server sees.
    const UNDER_QUOTA: &str = r#"set -e
        mount -t tmpfs none /sys/fs/cgroup
        for group in $(cut -d: -f3 /proc/self/cgroup); do
            mkdir -p /sys/fs/cgroup$group /sys/fs/cgroup/cpu$group
            echo cpu > /sys/fs/cgroup$group/cgroup.controllers
            echo 100000 100000 > /sys/fs/cgroup$group/cpu.max
            echo 100000 > /sys/fs/cgroup/cpu$group/cpu.cfs_quota_us
            echo 100000 > /sys/fs/cgroup/cpu$group/cpu.cfs_period_us
        done
        exec "$@""#;
    let all = cpus("/proc/self/status");
    let unshared = Command::new("unshare").args(["-rm", "true"]).status();
    if !all.contains(['-', ',']) || !unshared.is_ok_and(|status| status.success()) {
        return skip("it needs two CPUs and a mount namespace");
    }
    let dir = scratch();
    let script = dir.join("under-quota");
    fs::write(&script, UNDER_QUOTA).unwrap();
    on_each_driver(|driver| {
        let is_pinned = |prelude: &str| {
            let echo = Process::start_after(prelude, ECHO, driver, "--cores 1");
            cpus(&echo.proc(&format!("{}/status", echo.cores()[0]))) != all
        };
        assert!(!is_pinned(&format!("exec unshare -rm sh {}", script.display())));
        // Unless the tests themselves run under a quota.
        let count = String::from_utf8(Command::new("nproc").output().unwrap().stdout).unwrap();
        assert_eq!(is_pinned("exec"), count.trim() == Cores::allowed().to_string());
    });
}

#[test]
fn the_cores_fit_the_cpus_that_are_allowed() {
    let cpus = cpus("/proc/self/status");
    let last: u64 = cpus.rsplit(['\t', ',', '-']).next().unwrap().parse().unwrap();
    on_each_driver(|driver| {
        let echo = Process::start_after(&format!("exec taskset -c {last}"), ECHO, driver, "");
        echo.served();
        let [core] = &*echo.cores() else { panic!("{:?}", echo.cores()) };
        assert_eq!(echo.figure(&format!("{core}/status"), "Cpus_allowed_list:"), last);
    });
}

#[test]
fn the_soft_descriptor_limit_is_raised() {
    let echo =
        Process::start_after("ulimit -Sn 64; ulimit -Hn 500; exec", ECHO, "epoll", "--cores 1");
    assert_eq!(echo.figure("limits", "Max open files"), 500);
}

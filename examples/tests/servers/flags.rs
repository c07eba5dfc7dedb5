use crate::process::{ECHO, PROXY, Process, on_each_driver};
use ringfence::Cores;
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

#[test]
fn the_cores_fit_the_cpus_that_are_allowed() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let cpus = status.lines().find(|line| line.starts_with("Cpus_allowed_list:")).unwrap();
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

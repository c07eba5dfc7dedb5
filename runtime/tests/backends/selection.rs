use libc::{EINVAL, ENOMEM, ENOSYS, EPERM};
use libc::{SYS_io_uring_enter, SYS_io_uring_register, SYS_io_uring_setup};
use ringfence::{Builder, Cores, Driver, DriverChoice, Runtime, scope};
use ringfence_testkit::*;
use std::io::{self, ErrorKind};
use std::process::Command;
use std::{env, fs};

/// Each way of refusing io_uring, and a word of its remedy.
const REFUSALS: [(i32, &str); 4] =
    [(EPERM, "seccomp"), (ENOSYS, "gVisor"), (ENOMEM, "memlock"), (EINVAL, "older than 6.1")];

fn with(driver: Driver) -> Builder {
    Runtime::builder().driver(driver)
}

async fn serve() {
    let (client, server) = pair().await;
    let exchange = scope("exchange").fail_fast(async |s| -> io::Result<()> {
        client.send_all("ping").await?;
        assert_eq!(&*server.read_exact(s.pool(), 4).await?, b"ping");
        Ok(())
    });
    exchange.await.unwrap();
}

fn assert_explains(text: &str, number: i32, remedy: &str) {
    let sysctl = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").unwrap_or_default();
    let is_sysctl = number == EPERM && matches!(sysctl.trim(), "1" | "2");
    assert!(text.contains(if is_sysctl { "io_uring_disabled" } else { remedy }), "{text}");
    assert!(text.contains(&io::Error::from_raw_os_error(number).to_string()), "{text}");
}

/// Fails `call` in each way, and checks both the automatic and the forced mode.
fn refuse(call: libc::c_long) {
    for (number, remedy) in REFUSALS {
        let test = || {
            let runtime = with(Driver::Auto).build().unwrap();
            assert_eq!(runtime.driver().driver(), Some(Driver::Epoll));
            assert_explains(runtime.driver().reason(), number, remedy);
            runtime.block_on(serve());

            let error = with(Driver::IoUring).build().unwrap_err();
            assert_eq!(error.kind(), io::Error::from_raw_os_error(number).kind());
            assert_explains(&error.to_string(), number, remedy);
        };
        intercept(&[call], |_| Some(number), test);
    }
}

#[test]
fn a_refused_ring_means_epoll_or_an_error_with_the_remedy() {
    // A filter that refuses io_uring already would answer before ours.
    with_io_uring(|_| refuse(SYS_io_uring_setup));
}

#[test]
fn so_does_a_ring_that_can_be_set_up_but_not_used() {
    with_io_uring(|_| [SYS_io_uring_register, SYS_io_uring_enter].into_iter().for_each(refuse));
}

#[test]
fn io_uring_is_preferred_even_if_it_must_wait_for_memory_or_shrink() {
    with_io_uring(|_| {
        for (call, times) in [(SYS_io_uring_setup, 7), (SYS_io_uring_register, 2)] {
            let mut refusals = std::iter::repeat_n(ENOMEM, times);
            let test = || {
                let runtime = with(Driver::Auto).build().unwrap();
                assert_eq!(runtime.driver().to_string(), "io-uring (it is available)");
                runtime.block_on(serve());
            };
            intercept(&[call], |_| refusals.next(), test);
        }
    });
}

#[test]
fn forced_epoll_never_tries_io_uring() {
    let test = || run(&with(Driver::Epoll), serve());
    with_io_uring(|_| intercept(&[SYS_io_uring_setup], |_| panic!("a ring was set up"), test));
}

/// `intercept` fails if a thread is left.
#[test]
fn a_refusal_on_the_second_core_alone_decides_for_all() {
    let cores = |driver| Cores::new().count(3).runtime(with(driver));
    with_io_uring(|_| {
        for (number, remedy) in REFUSALS {
            let test = || {
                let choices = cores(Driver::Auto).run(async |_| {
                    serve().await;
                    io::Result::Ok(DriverChoice::current())
                });
                let choices = choices.unwrap();
                assert_eq!(choices, vec![choices[0].clone(); 3]);
                assert_eq!(choices[0].driver(), Some(Driver::Epoll));
                assert_explains(choices[0].reason(), number, remedy);

                let forced = cores(Driver::IoUring)
                    .run(async |_| -> io::Result<()> { panic!("a body has started") });
                assert_explains(&forced.unwrap_err().to_string(), number, remedy);
            };
            let judge = |call: Call| (call.thread_name() == "ringfence-1").then_some(number);
            intercept(&[SYS_io_uring_setup], judge, test);
        }
    });
}

#[test]
fn a_driver_is_parsed_as_it_prints() {
    for driver in [Driver::Auto, Driver::IoUring, Driver::Epoll] {
        assert_eq!(driver.to_string().parse::<Driver>().unwrap(), driver);
    }
    assert_eq!("uring".parse::<Driver>().unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn the_variable_chooses_unless_the_builder_has() {
    const NAME: &str = "selection::the_variable_chooses_unless_the_builder_has";
    if let Ok(expected) = env::var("EXPECTED_CHOICE") {
        refuse_io_uring().unwrap();
        let choice = |builder: Builder| builder.build().map(|runtime| runtime.driver());
        let got = choice(Runtime::builder()).map_or_else(|e| e.to_string(), |c| c.to_string());
        assert!(got.contains(&expected), "{got}");
        assert_eq!(choice(with(Driver::Epoll)).unwrap().to_string(), "epoll (set by the program)");
        return assert!(choice(with(Driver::Auto)).unwrap().reason().contains("unavailable"));
    }
    for (value, expected) in [
        ("", "epoll (io_uring is unavailable"),
        ("auto", "epoll (io_uring is unavailable"),
        ("epoll", "epoll (set by RINGFENCE_DRIVER)"),
        ("io-uring", "not io-uring (set by RINGFENCE_DRIVER)"),
        ("a\nb", r#"RINGFENCE_DRIVER: "a\nb" is not a driver: choose auto, io-uring or epoll"#),
    ] {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", NAME]).env("RINGFENCE_DRIVER", value);
        let output = child.env("EXPECTED_CHOICE", expected).output().unwrap().stdout;
        let output = String::from_utf8_lossy(&output);
        assert!(output.contains("ok. 1 passed"), "{output}");
    }
}

#[test]
fn the_default_queues_are_sized_for_all_cores_together() {
    use nix::sys::resource::{Resource::RLIMIT_MEMLOCK, getrlimit, setrlimit};
    // The completion entries of each ring in the process.
    let rings = || {
        let files = fs::read_dir("/proc/self/fdinfo").unwrap();
        let text = String::from_iter(files.flat_map(|file| fs::read_to_string(file?.path())));
        let masks = text.lines().filter_map(|line| line.strip_prefix("CqMask:\t0x"));
        Vec::from_iter(masks.map(|mask| usize::from_str_radix(mask, 16).unwrap() + 1))
    };
    let test = |builder: Builder| {
        const CORES: usize = 16;
        // Room for 16 of the smallest rings, and not for 16 of the largest.
        // SAFETY: `sysconf` has no preconditions.
        let limit =
            CORES as u64 * (3 * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64 + 49_152);
        if setrlimit(RLIMIT_MEMLOCK, limit, getrlimit(RLIMIT_MEMLOCK).unwrap().1).is_err() {
            return skip("the hard limit on locked memory is too low");
        }
        let seen = Cores::new().count(CORES).runtime(builder).run(async |_| {
            serve().await;
            io::Result::Ok(rings())
        });
        let sizes = seen.unwrap().concat();
        assert!(sizes.len() >= CORES && sizes.iter().all(|&size| size == sizes[0] && size < 4096));
    };
    in_own_process(|| with_io_uring(test));
}

use crate::{cores, panic_text, reporting};
use ringfence::time::sleep;
use ringfence::{Builder, Cores, Reason, ScopeError, core_count, core_index, shield};
use ringfence_testkit::{LONG, SHORT, with_real_backends};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};
use std::time::Duration;
use std::{fs, io};

/// Core 1 of three does `trouble`. The others note why they were cancelled, after slow cleanup.
fn with_trouble(
    builder: Builder,
    cleaned_up: &Mutex<Vec<Reason>>,
    trouble: impl Fn() -> io::Result<()> + Sync,
) -> Result<Vec<()>, ScopeError<io::Error>> {
    let all_run = Barrier::new(3);
    cores(3, builder).run(async |_| {
        all_run.wait();
        if core_index() == Some(1) {
            return trouble();
        }
        let why = sleep(Duration::MAX).await.unwrap_err();
        shield("flush", LONG, sleep(SHORT)).await?;
        cleaned_up.lock().unwrap().push(why.reason());
        Err(why.into())
    })
}

#[test]
fn a_failure_on_one_core_cancels_and_joins_the_rest() {
    with_real_backends(|builder| {
        let cleaned_up = Mutex::default();
        let ended = with_trouble(builder, &cleaned_up, || Err(io::ErrorKind::NotFound.into()));
        let error = ended.unwrap_err();
        assert_eq!((error.failures().len(), error.cancelled()), (1, None));
        assert_eq!(error.into_cause().kind(), io::ErrorKind::NotFound);
        assert_eq!(cleaned_up.into_inner().unwrap(), [Reason::Failure; 2]);
    });
}

#[test]
fn a_panic_on_one_core_resumes_after_the_rest_are_joined() {
    with_real_backends(|builder| {
        let cleaned_up = Mutex::default();
        let run = AssertUnwindSafe(|| with_trouble(builder, &cleaned_up, || panic!("core 1")));
        assert_eq!(panic_text(catch_unwind(run).unwrap_err()), "core 1");
        assert_eq!(cleaned_up.into_inner().unwrap(), [Reason::Failure; 2]);
    });
}

#[test]
fn values_come_in_the_order_of_the_cores() {
    with_real_backends(|builder| {
        let seen = cores(3, builder).run(async |_| io::Result::Ok(core_index().zip(core_count())));
        assert_eq!(seen.unwrap(), [Some((0, 3)), Some((1, 3)), Some((2, 3))]);
        assert_eq!((core_index(), core_count()), (None, None));
    });
}

fn cpus_of_this_thread() -> io::Result<String> {
    let status = fs::read_to_string("/proc/thread-self/status")?;
    let cpus = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    Ok(cpus.unwrap().trim().to_owned())
}

#[test]
fn each_core_is_pinned_to_a_cpu_of_its_own_only_on_request() {
    with_real_backends(|builder| {
        let all = Cores::new().runtime(builder);
        let pinned = all.clone().pin(true).run(async |_| cpus_of_this_thread()).unwrap();
        let pinned: Vec<usize> = pinned.iter().map(|cpu| cpu.parse().unwrap()).collect();
        assert!(pinned.len() == Cores::allowed() && pinned.is_sorted_by(|a, b| a < b));
        let free = all.run(async |_| cpus_of_this_thread()).unwrap();
        assert_eq!(free, vec![cpus_of_this_thread().unwrap(); Cores::allowed()]);
    });
}

#[test]
fn a_pinned_core_counts_all_the_allowed_cpus_and_can_start_cores_on_them() {
    with_real_backends(|builder| {
        let all = || Cores::new().runtime(builder.clone());
        let cpus = |pin| all().pin(pin).run(async |_| cpus_of_this_thread()).unwrap();
        let look = || (Cores::allowed(), cpus(true), cpus(false));
        let inside = all().count(1).pin(true).run(async |_| io::Result::Ok(look()));
        assert_eq!(inside.unwrap(), [look()]);
    });
}

#[test]
fn a_count_out_of_range_starts_nothing() {
    for (count, pin) in [(0, false), (Cores::allowed() + 1, true), (4097, false)] {
        let ended =
            Cores::new().count(count).pin(pin).run(async |_| -> io::Result<()> { unreachable!() });
        assert_eq!(ended.unwrap_err().into_cause().kind(), io::ErrorKind::InvalidInput);
    }
}

#[test]
fn reports_are_inspected_whether_the_runtime_is_set_before_or_after() {
    with_real_backends(|builder| {
        let (builder, hooked) = reporting(builder);
        let (tell, inspected) = std::sync::mpsc::channel();
        let inspector = |name| {
            let tell = tell.clone();
            move |_: &ringfence::Report| tell.send(name).unwrap()
        };
        let cores = Cores::new().count(1).inspect_reports(inspector("before"));
        let ran = cores.runtime(builder).inspect_reports(inspector("after")).run(async |_| {
            let mut dropped = std::pin::pin!(ringfence::scope("dropped").fail_fast(async |s| {
                s.defer("skipped", LONG, sleep(SHORT));
                sleep(LONG).await
            }));
            assert!(ringfence_testkit::poll_once(dropped.as_mut()).await.is_pending());
            io::Result::Ok(())
        });
        assert_eq!(ran.unwrap_err().to_string(), "`skipped` is cleanup that could not run");
        assert_eq!(hooked.try_iter().count(), 1);
        assert_eq!(inspected.try_iter().collect::<Vec<_>>(), ["before", "after"]);
    });
}

use crate::ms;
use ringfence::observe::{CoreStatus, Observer};
use ringfence::time::timeout;
use ringfence::{Builder, Cancelled, Cores, ReportKind, Runtime, remote, scope};
use ringfence_testkit::*;
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::{fs, io, thread};

#[test]
fn a_blocking_poll_is_reported_with_its_path_while_it_still_blocks() {
    with_real_backends(|builder| {
        let observer = Observer::builder().stall_threshold(ms(20)).build();
        let (report, reports) = mpsc::channel();
        let builder =
            builder.observer(&observer).on_report(move |stall| drop(report.send(stall.clone())));
        let blocks = async {
            // Only the report ends this poll. On a busy machine, others can come before it.
            let path = ["page", "render", "timeout"];
            let mut reports = std::iter::from_fn(|| reports.recv_timeout(LONG).ok());
            assert_eq!(
                reports.find(|stall| stall.path() == path).unwrap().kind(),
                ReportKind::Stall
            );

            let snapshot = thread::scope(|threads| {
                threads.spawn(|| observer.snapshot_blocking(ms(1))).join().unwrap()
            });
            assert_eq!(
                (snapshot.cores[0].status, &snapshot.cores[0].blocked_in[..]),
                (CoreStatus::Stalled, &path[..])
            );
            assert!(snapshot.to_string().starts_with("core 0: stalled in page/render/timeout\n"));
            assert!(snapshot.to_prometheus().ends_with("ringfence_core_up{core=\"0\"} 0\n"));
            Ok::<_, Cancelled>(())
        };
        let page =
            scope("page").fail_fast(async |s| s.spawn("render", timeout(LONG, blocks)).await);
        builder.build().unwrap().block_on(page).unwrap();
    });
}

/// Returns once a watchdog has had the time to report a poll that began now.
fn outlast_the_threshold(builder: Builder) {
    let (report, reports) = mpsc::channel();
    let builder = builder.on_report(move |_| _ = report.send(()));
    let blocks = scope("witness").fail_fast(async |_| io::Result::Ok(reports.recv_timeout(LONG)));
    builder.build().unwrap().block_on(blocks).unwrap().unwrap();
}

#[test]
fn a_core_that_sleeps_is_not_in_any_poll() {
    let core_stat =
        Path::new("/proc").join(fs::read_link("/proc/thread-self").unwrap()).join("stat");
    with_real_backends(|builder| {
        let watched =
            || builder.clone().observer(&Observer::builder().stall_threshold(ms(20)).build());
        let ((report, reports), (wake, mut woken)) = (mpsc::channel(), remote::oneshot());
        let (napping, is_napping) = mpsc::channel();
        let runtime = watched().on_report(move |stall| drop(report.send(stall.clone())));
        let (witnesses, core_stat) = ([watched(), watched()], core_stat.clone());
        let counter = thread::spawn(move || {
            is_napping.recv().unwrap();
            while !fs::read_to_string(&core_stat).unwrap().contains(") S ") {
                thread::yield_now();
            }
            // On a busy machine, the polls before the nap can be slow enough to be reported.
            reports.try_iter().for_each(drop);
            witnesses.into_iter().for_each(outlast_the_threshold);
            wake.send(reports.try_iter().count()).unwrap();
        });
        let nap = async {
            napping.send(()).unwrap();
            woken.recv().await
        };
        let naps = scope("naps").fail_fast(async |s| s.spawn("nap", nap).await);
        assert_eq!(runtime.build().unwrap().block_on(naps).unwrap(), Some(0));
        counter.join().unwrap();
    });
}

#[test]
fn the_watchdog_does_not_share_the_pin_of_its_core() {
    let observer = Observer::builder().stall_threshold(ms(20)).build();
    let (tell, told) = mpsc::channel();
    let cpus = || thread::available_parallelism().unwrap().get();
    // The hook runs on the watchdog's thread.
    let runtime = Runtime::builder().observer(&observer).on_report(move |_| _ = tell.send(cpus()));
    let told = Mutex::new(told);
    let seen = Cores::new()
        .count(1)
        .pin(true)
        .runtime(runtime)
        .run(async |_| io::Result::Ok((cpus(), told.lock().unwrap().recv_timeout(LONG))));
    assert_eq!(seen.unwrap(), [(1, Ok(Cores::allowed()))]);
}

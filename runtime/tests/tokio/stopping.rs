//! What becomes of tokio's tasks and threads when their core stops.

use crate::*;
use ringfence::observe::Observer;
use ringfence::time::sleep;
use ringfence::{Cores, Local, ReportKind, Runtime, core_index, scope};
use ringfence_testkit::*;
use std::future::pending;
use std::io;
use std::sync::mpsc;
use std::time::Duration;

fn kinds(reports: &Mutex<Vec<Report>>) -> Vec<ReportKind> {
    reports.lock().unwrap().iter().map(Report::kind).collect()
}

#[test]
fn tasks_get_time_to_end_and_the_rest_are_dropped_and_counted() {
    with_hosts(|builder| {
        let observer = Observer::new();
        let (builder, reports) = recording(builder.observer(&observer));
        let (held, (ended, has_ended)) = (Arc::new(()), mpsc::channel());
        run(&builder, async {
            // A scope that is still open in it is not forgotten.
            tokio::spawn(Local::new(async move {
                scope("last").fail_fast(async |_| sleep(10 * SHORT).await).await.unwrap();
                ended.send(()).unwrap();
            }));
            for held in [held.clone(), held.clone()] {
                tokio::spawn(async move { (pending::<()>().await, held) });
            }
            sleep(SHORT).await.unwrap();
        });
        assert_eq!((has_ended.try_recv(), Arc::strong_count(&held)), (Ok(()), 1));
        assert_eq!(kinds(&reports), [ReportKind::TokioTasksDropped(2)]);
        let metrics = observer.snapshot_blocking(LONG).to_prometheus();
        assert!(metrics.contains("ringfence_tokio_tasks_dropped_total{core=\"0\"} 2"), "{metrics}");
    });
}

#[test]
fn a_blocking_job_that_hangs_is_abandoned_and_one_that_ends_is_not() {
    with_hosts(|builder| {
        let (builder, reports) = recording(builder);
        run(&builder, async { tokio::task::spawn_blocking(|| {}).await.unwrap() });
        assert_eq!(kinds(&reports), []);

        let (_release, released) = mpsc::channel::<()>();
        let (started, has_started) = futures_channel::oneshot::channel();
        run(&builder, async {
            tokio::task::spawn_blocking(move || (started.send(()), released.recv()));
            has_started.await.unwrap();
        });
        assert_eq!(kinds(&reports), [ReportKind::Abandoned]);
    });
}

/// As a thread that writes out what a task sends it.
#[test]
fn a_blocking_job_that_waits_for_a_dropped_task_gets_to_finish() {
    with_hosts(|builder| {
        let (builder, reports) = recording(builder);
        let ((lines, to_write), (flushed, has_flushed)) = (mpsc::channel::<()>(), mpsc::channel());
        let (started, has_started) = futures_channel::oneshot::channel();
        run(&builder, async {
            tokio::spawn(async move { (pending::<()>().await, lines) });
            tokio::task::spawn_blocking(move || {
                started.send(()).unwrap();
                to_write.recv().unwrap_err();
                std::thread::sleep(10 * SHORT);
                flushed.send(()).unwrap();
            });
            has_started.await.unwrap();
        });
        assert_eq!(has_flushed.try_recv(), Ok(()));
        assert_eq!(kinds(&reports), [ReportKind::TokioTasksDropped(1)]);
    });
}

/// As a pool's connection does, which lives on the core that opened it.
#[test]
fn a_task_serves_other_cores_long_after_its_own_has_drained() {
    with_epoll(|builder| {
        let (ask, asked) = tokio::sync::mpsc::channel::<tokio::sync::oneshot::Sender<u8>>(1);
        let asked = Mutex::new(Some(asked));
        let answers = Cores::new().count(2).runtime(builder).tokio(true).run(async |_| {
            if core_index() == Some(0) {
                let mut asked = asked.lock().unwrap().take().unwrap();
                tokio::spawn(async move { asked.recv().await.unwrap().send(7) });
                return io::Result::Ok(0);
            }
            sleep(Duration::from_millis(1500)).await?;
            let (answer, answered) = tokio::sync::oneshot::channel();
            ask.send(answer).await.unwrap();
            Ok(answered.await.unwrap())
        });
        assert_eq!(answers.unwrap(), [0, 7]);
    });
}

#[test]
fn a_host_can_be_dropped_inside_another_runtime() {
    with_hosts(|builder| {
        let (builder, reports) = recording(builder);
        let inner = builder.build().unwrap();
        inner.block_on(async { drop(tokio::spawn(pending::<()>())) });
        Runtime::builder().tokio(true).build().unwrap().block_on(async { drop(inner) });
        assert_eq!(kinds(&reports), [ReportKind::TokioTasksDropped(1)]);
    });
}

#[test]
fn a_host_leaves_no_descriptor_and_survives_a_drop_in_a_forked_child() {
    in_own_process(|| {
        // tokio's signal pipe is the process's, and stays.
        on_hosts(async || {});
        let before = open_descriptors();
        with_hosts(|builder| {
            let mut runtime = Some(builder.build().unwrap());
            fork(|| drop(runtime.take())).join();
            runtime.unwrap().block_on(sleep(SHORT)).unwrap();
        });
        assert_eq!(open_descriptors(), before);
    });
}

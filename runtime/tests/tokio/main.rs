//! A core that hosts tokio, and the futures of other crates.

mod fairness;
mod on_cancel;
mod running;
mod stopping;

use ringfence::{Builder, Report};
use ringfence_testkit::{run, with_real_backends};
use std::sync::{Arc, Mutex};

fn with_hosts(test: impl Fn(Builder)) {
    with_real_backends(|builder| test(builder.tokio(true)));
}

fn on_hosts(test: impl AsyncFn()) {
    with_hosts(|builder| run(&builder, test()));
}

fn recording(builder: Builder) -> (Builder, Arc<Mutex<Vec<Report>>>) {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let recorded = reports.clone();
    (builder.on_report(move |report| recorded.lock().unwrap().push(report.clone())), reports)
}

/// A task that keeps tokio from ever waiting in the kernel.
async fn never_idle() {
    loop {
        tokio::task::yield_now().await;
    }
}

/// Runs `test` beside a tokio that is otherwise idle, and beside one that never is.
fn beside_idle_and_busy_guests(test: impl AsyncFn()) {
    on_hosts(&test);
    on_hosts(async || {
        let busy = tokio::spawn(never_idle());
        test().await;
        busy.abort();
    });
}

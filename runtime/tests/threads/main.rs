//! Work on other threads and cores, and signals.

mod blocking;
mod channels;
mod children;
mod cores;
mod fork;
mod signals;

use ringfence::{Builder, Cores, Report, ReportKind};
use std::sync::mpsc::{self, Receiver};

/// A builder whose reports arrive as their kind and path.
fn reporting(builder: Builder) -> (Builder, Receiver<(ReportKind, String)>) {
    let (tell, told) = mpsc::channel();
    let hook = move |report: &Report| _ = tell.send((report.kind(), report.path().join("/")));
    (builder.on_report(hook), told)
}

fn cores(count: usize, builder: Builder) -> Cores {
    Cores::new().count(count).runtime(builder)
}

fn panic_text(payload: Box<dyn std::any::Any + Send>) -> &'static str {
    *payload.downcast().unwrap()
}

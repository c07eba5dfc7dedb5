//! Small actors and observers.

use futures_util::FutureExt;
use ringfence::time::sleep;
use ringfence::{Builder, CancelHandle, Cancelled, Failure, Reason, ReportKind};
use ringfence::{Scope, ScopeError, scope};
use ringfence_testkit::*;
use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) type Outcome<T = ()> = io::Result<T>;

/// A wait of the runtime that only a cancellation ends.
pub(crate) async fn forever() -> Outcome {
    Ok(sleep(Duration::MAX).await?)
}

/// A wait that the runtime knows nothing of, and that never ends.
pub(crate) async fn foreign() -> Outcome {
    std::future::pending().await
}

pub(crate) async fn fail(message: &str) -> Outcome {
    Err(io::Error::other(message))
}

pub(crate) async fn panics(message: &str) -> Outcome {
    panic!("{message}")
}

/// Runs a scope called `job`, whose body gets a function that cancels it.
pub(crate) async fn job<'env, T>(
    body: impl for<'s> AsyncFnOnce(&'s Scope<'s, 'env, io::Error>, &'s dyn Fn()) -> Outcome<T>,
) -> Result<T, ScopeError<io::Error>> {
    let handle = CancelHandle::new();
    let builder = scope("job").cancel_on(&handle);
    builder.fail_fast(async |s| body(s, s.own(move || handle.cancel())).await).await
}

/// The reason and the scope of the cancellation that `result` failed with.
#[track_caller]
pub(crate) fn cancellation<T>(result: Result<T, impl Into<io::Error>>) -> (Reason, &'static str) {
    let error = result.err().expect("it succeeded").into();
    let cancelled = Cancelled::from_io(&error).unwrap_or_else(|| panic!("not cancelled: {error}"));
    (cancelled.reason(), cancelled.scope())
}

/// The tasks' names, sorted, since the simulator shuffles tasks.
pub(crate) fn names<E>(failures: &[Failure<E>]) -> Vec<&'static str> {
    let mut names: Vec<_> = failures.iter().map(Failure::task).collect();
    names.sort_unstable();
    names
}

pub(crate) fn message(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
    text.unwrap_or_else(|| *payload.downcast().unwrap())
}

pub(crate) async fn panic_of(future: impl Future) -> String {
    message(AssertUnwindSafe(future).catch_unwind().await.err().expect("it did not panic"))
}

/// Runs `test` on every backend. It must cause exactly these reports, given as kind and path.
pub(crate) fn reporting(expected: &[(ReportKind, &str)], test: impl AsyncFn()) {
    reporting_on(Backends::Every, expected, test);
}

/// Where a test runs.
#[derive(Clone, Copy)]
pub(crate) enum Backends {
    Every,
    /// For a budget that must outlast some polls, and then run out.
    Simulator,
}

impl Backends {
    pub(crate) fn each(self, test: impl Fn(Builder)) {
        match self {
            Backends::Every => with_every_backend(test),
            Backends::Simulator => with_simulator(test),
        }
    }
}

pub(crate) fn reporting_on(
    backends: Backends,
    expected: &[(ReportKind, &str)],
    test: impl AsyncFn(),
) {
    backends.each(|builder| {
        let reports = Arc::new(Mutex::new(Vec::new()));
        let sink = reports.clone();
        let builder = builder.on_report(move |report| {
            sink.lock().unwrap().push((report.kind(), report.path().join("/")))
        });
        run(&builder, test());
        let reports = reports.lock().unwrap();
        let reports: Vec<_> = reports.iter().map(|(kind, path)| (*kind, &**path)).collect();
        assert_eq!(reports, expected);
    });
}

/// What happened, in order.
#[derive(Default)]
pub(crate) struct Log(RefCell<Vec<&'static str>>);

impl Log {
    pub(crate) fn note(&self, event: &'static str) {
        self.0.borrow_mut().push(event);
    }

    /// A task that notes `event` when it is first polled.
    pub(crate) async fn run(&self, event: &'static str) -> Outcome {
        self.note(event);
        Ok(())
    }

    pub(crate) fn on_drop(&self, event: &'static str) -> OnDrop<impl FnMut()> {
        OnDrop(move || self.note(event))
    }

    pub(crate) fn events(&self) -> Vec<&'static str> {
        self.0.borrow().clone()
    }
}

pub(crate) struct OnDrop<F: FnMut()>(pub(crate) F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs `future`, and drops `value` when it ends or is dropped, polled or not.
pub(crate) async fn holding<T, F: Future>(value: T, future: F) -> F::Output {
    let _value = value;
    future.await
}

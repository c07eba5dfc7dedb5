//! Threads that run only when they are resumed, and until they suspend themselves.
//!
//! A fiber is a real thread in all that a program can see: it has its own thread-locals, name and
//! count of panics. Whoever resumes it waits, so one runs at a time, and each sees all that the
//! others have written. That is why they may share the simulator's `Rc`s.
//!
//! There are two kinds, which give the same run. [`Signalled`] works everywhere. The one in
//! `switched.rs` is much quicker, and needs x86-64 and no sanitizer.

#[cfg(target_arch = "x86_64")]
mod switched;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::mpsc;
use std::{io, mem, process, thread};

/// What Linux gives a program's main thread.
const STACK_SIZE: usize = 8 << 20;

thread_local!(static SUSPEND: Cell<Option<NonNull<dyn Fn()>>> = const { Cell::new(None) });

/// One that is dropped before its end is leaked, and never runs again.
pub(super) struct Fiber(Option<Box<dyn Resume>>);

trait Resume {
    /// Runs until it suspends itself. Returns true if it has ended instead.
    fn resume(&mut self) -> bool;

    /// Waits for the destructors of its thread-locals, after its end.
    fn join(self: Box<Self>);
}

impl Fiber {
    /// A fiber that will call `main` when it is first resumed. If that unwinds, the process aborts.
    pub(super) fn new(name: String, main: Box<dyn FnOnce()>) -> io::Result<Fiber> {
        let thread = thread::Builder::new().name(name.replace('\0', ""));
        #[cfg(target_arch = "x86_64")]
        if switched::is_possible() {
            return Ok(Fiber(Some(Box::new(switched::Switched::new(thread, main)?))));
        }
        Ok(Fiber(Some(Box::new(Signalled::new(thread, main)?))))
    }

    /// Runs it until it suspends itself, and gives it back unless it has ended.
    pub(super) fn resume(mut self) -> Option<Fiber> {
        if !self.0.as_mut()?.resume() {
            return Some(self);
        }
        self.0.take()?.join();
        None
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        mem::forget(self.0.take());
    }
}

/// Returns to whoever resumed the calling fiber. False if the caller is none, or is past its `main`.
pub(super) fn suspend() -> bool {
    // SAFETY: `run` sets it to a closure that outlives `main`, and clears it afterwards.
    SUSPEND.get().map(|suspend| unsafe { suspend.as_ref()() }).is_some()
}

fn run(main: Box<dyn FnOnce()>, suspend: &dyn Fn()) {
    // SAFETY: only the lifetime changes, and the pointer is cleared before that ends.
    let suspend = unsafe { mem::transmute::<&dyn Fn(), &'static dyn Fn()>(suspend) };
    SUSPEND.set(Some(NonNull::from(suspend)));
    if catch_unwind(AssertUnwindSafe(main)).is_err() {
        process::abort();
    }
    SUSPEND.set(None);
}

/// Runs on its own thread, which the kernel has to wake for each turn.
struct Signalled {
    go: mpsc::Sender<()>,
    has_ended: mpsc::Receiver<bool>,
    thread: thread::JoinHandle<()>,
}

impl Signalled {
    fn new(thread: thread::Builder, main: Box<dyn FnOnce()>) -> io::Result<Signalled> {
        struct Main(Box<dyn FnOnce()>);
        // SAFETY: it runs only while the thread that made it waits on a channel.
        unsafe impl Send for Main {}

        let ((go, turns), (report, has_ended)) = (mpsc::channel(), mpsc::channel());
        let main = Main(main);
        let thread = thread.stack_size(STACK_SIZE).spawn(move || {
            let wait = || turns.recv().expect("a fiber that has not ended is leaked");
            let tell = |has_ended| report.send(has_ended).expect("its resumer waits");
            wait();
            run({ main }.0, &|| {
                tell(false);
                wait();
            });
            tell(true);
        })?;
        Ok(Signalled { go, has_ended, thread })
    }
}

impl Resume for Signalled {
    fn resume(&mut self) -> bool {
        self.go.send(()).expect("it waits for its turn");
        self.has_ended.recv().expect("it reports after each turn")
    }

    fn join(self: Box<Self>) {
        self.thread.join().expect("its main does not unwind");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::RefCell;
    use std::rc::Rc;

    type Log = Rc<RefCell<Vec<String>>>;

    fn takes_turns_with_thread_locals_of_its_own(new: impl Fn(&str, Box<dyn FnOnce()>) -> Fiber) {
        struct Farewell(Log);
        impl Drop for Farewell {
            fn drop(&mut self) {
                self.0.borrow_mut().push(format!("ended after {}", COUNT.get()));
            }
        }
        thread_local! {
            static COUNT: Cell<u32> = const { Cell::new(0) };
            static FAREWELL: Cell<Option<Farewell>> = const { Cell::new(None) };
        }

        let log = Log::default();
        let mut fibers = ["a", "b"].map(|name| {
            let log = log.clone();
            let main = move || {
                FAREWELL.set(Some(Farewell(log.clone())));
                for _ in 0..2 {
                    COUNT.set(COUNT.get() + 1);
                    let name = thread::current().name().unwrap().to_owned();
                    log.borrow_mut().push(format!("{name}{}", COUNT.get()));
                    assert!(suspend());
                }
            };
            Some(new(name, Box::new(main)))
        });
        for _ in 0..3 {
            fibers = fibers.map(|fiber| fiber.unwrap().resume());
        }
        assert!(fibers.iter().all(Option::is_none) && !suspend() && COUNT.get() == 0);
        assert_eq!(*log.borrow(), ["a1", "b1", "a2", "b2", "ended after 2", "ended after 2"]);
    }

    #[test]
    fn both_kinds_of_fiber_take_turns_with_thread_locals_of_their_own() {
        takes_turns_with_thread_locals_of_its_own(|name, main| {
            Fiber::new(name.into(), main).unwrap()
        });
        takes_turns_with_thread_locals_of_its_own(|name, main| {
            let thread = thread::Builder::new().name(name.into());
            Fiber(Some(Box::new(Signalled::new(thread, main).unwrap())))
        });
    }
}

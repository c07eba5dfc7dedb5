//! A fiber whose turn costs no system call: it runs on the resumer's thread, with a stack of its own
//! and the thread pointer of another thread.
//!
//! That thread, the *owner*, exists only so that the C library and `std` set up its thread-locals,
//! and later destroy them. In between it sleeps with its signals blocked, and touches none of them.

use super::{Resume, STACK_SIZE, run};
use crate::util::futex;
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, Yielder};
use nix::sys::signal::SigSet;
use std::arch::asm;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::{io, thread};

const STARTING: u32 = 0;
const LENT: u32 = 1;
const RETURNED: u32 = 2;

/// How many stacks a resumer keeps for later fibers. A fresh one costs a page fault for each page.
const SPARE_STACKS: usize = 32;

thread_local!(static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) });

/// Whether the kernel lets a program write its thread pointer (`HWCAP2_FSGSBASE`), and no sanitizer
/// is linked in. One of those would have to be told of each switch.
pub(super) fn is_possible() -> bool {
    let sanitizer: usize;
    // SAFETY: it only takes the address of a weak symbol, which is null if nothing defines it.
    unsafe {
        asm!(
            ".weak __sanitizer_set_death_callback",
            "mov {}, [rip + __sanitizer_set_death_callback@GOTPCREL]",
            out(reg) sanitizer,
            options(nostack, preserves_flags, readonly),
        );
    }
    // SAFETY: it only reads the auxiliary vector.
    sanitizer == 0 && unsafe { libc::getauxval(libc::AT_HWCAP2) } & 2 != 0
}

#[derive(Default)]
struct Loan {
    state: AtomicU32,
    thread_pointer: AtomicUsize,
}

impl Loan {
    fn set(&self, state: u32) {
        self.state.store(state, Ordering::Release);
        futex::wake(&self.state);
    }

    fn wait_while(&self, state: u32) {
        while self.state.load(Ordering::Acquire) == state {
            futex::wait(&self.state, state);
        }
    }
}

pub(super) struct Switched {
    coroutine: Coroutine<(), (), (), DefaultStack>,
    loan: Arc<Loan>,
    owner: thread::JoinHandle<()>,
}

impl Switched {
    pub(super) fn new(owner: thread::Builder, main: Box<dyn FnOnce()>) -> io::Result<Switched> {
        let spare = STACKS.try_with(|stacks| stacks.borrow_mut().pop()).ok().flatten();
        let stack = spare.map_or_else(|| DefaultStack::new(STACK_SIZE), Ok)?;
        let loan = Arc::new(Loan::default());
        let lender = loan.clone();
        let owner = owner.spawn(move || {
            SigSet::all().thread_block().expect("the set is valid");
            lender.thread_pointer.store(thread_pointer(), Ordering::Relaxed);
            lender.set(LENT);
            lender.wait_while(LENT);
        })?;
        loan.wait_while(STARTING);
        let body = |yielder: &Yielder<(), ()>, ()| run(main, &|| yielder.suspend(()));
        Ok(Switched { coroutine: Coroutine::with_stack(stack, body), loan, owner })
    }
}

impl Resume for Switched {
    // Not inlined, so that no use of a thread-local can be moved in between the two writes.
    #[inline(never)]
    fn resume(&mut self) -> bool {
        let own = thread_pointer();
        // SAFETY: the owner keeps that block alive and leaves it alone until `join`. The coroutine's
        // code always runs under this pointer and no other code does, and it does not unwind.
        unsafe { set_thread_pointer(self.loan.thread_pointer.load(Ordering::Relaxed)) };
        self.coroutine.resume(());
        // SAFETY: it is the caller's own.
        unsafe { set_thread_pointer(own) };
        self.coroutine.done()
    }

    fn join(self: Box<Self>) {
        self.loan.set(RETURNED);
        self.owner.join().expect("the owner runs nothing that panics");
        let stack = self.coroutine.into_stack();
        let _ = STACKS.try_with(|stacks| {
            let mut stacks = stacks.borrow_mut();
            stacks.push(stack);
            stacks.truncate(SPARE_STACKS);
        });
    }
}

fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI keeps the thread pointer in the first word of what it points to.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags)) };
    pointer
}

/// # Safety
/// [`is_possible`] must hold, and `pointer` must be that of a live thread which does not use it.
unsafe fn set_thread_pointer(pointer: usize) {
    // SAFETY: the caller's promise.
    unsafe { asm!("wrfsbase {}", in(reg) pointer, options(nostack, preserves_flags)) };
}

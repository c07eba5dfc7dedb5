//! G12 at random: wakers, destructors, policies and the report hook all call back into the runtime.
//! They poll, drop, forget and cancel scopes, spawn, and panic. Debug builds assert the tree's rules
//! meanwhile, and AddressSanitizer sees the rest. `RINGFENCE_SEEDS` sets how many games run on each
//! backend.

use crate::support::*;
use ringfence::observe::stats;
use ringfence::task::yield_now;
use ringfence::time::{idle_timeout, sleep, within};
use ringfence::{CancelHandle, Scope, Spawner, scope, select, shield};
use ringfence_net::TcpStream;
use ringfence_testkit::*;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::panic::{self, AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};
use std::thread::LocalKey;
use std::time::Duration;
use std::{io, ptr, thread};

type Boxed<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

const TICK: Duration = Duration::from_millis(1);

thread_local! {
    static RANDOM: RefCell<fastrand::Rng> = const { RefCell::new(fastrand::Rng::with_seed(0)) };
    /// How many more times `meddle` may act, and how many calls of it are on the stack.
    static FUEL: Cell<u32> = const { Cell::new(0) };
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static MAY_FORGET: Cell<bool> = const { Cell::new(false) };
    static ALIVE: Cell<u32> = const { Cell::new(0) };
    /// Panics other than those of `meddle`, which skip the hook.
    static REAL_PANICS: Cell<u32> = const { Cell::new(0) };

    static FUTURES: RefCell<Vec<Boxed<'static>>> = const { RefCell::new(Vec::new()) };
    /// Futures that are never polled or dropped again while their runtime lives.
    static FORGOTTEN: RefCell<Vec<Boxed<'static>>> = const { RefCell::new(Vec::new()) };
    static SPAWNERS: RefCell<Vec<Spawner>> = const { RefCell::new(Vec::new()) };
    static HANDLES: RefCell<Vec<CancelHandle>> = const { RefCell::new(Vec::new()) };
    static WAKERS: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
    static STREAMS: RefCell<Vec<Rc<TcpStream>>> = const { RefCell::new(Vec::new()) };
}

fn below(bound: usize) -> usize {
    RANDOM.with_borrow_mut(|random| random.usize(..bound))
}

/// One of the newest few.
fn recent<T: Clone>(list: &'static LocalKey<RefCell<Vec<T>>>) -> Option<T> {
    list.with_borrow(|list| list.iter().rev().nth(below(4)).cloned())
}

fn take_future() -> Option<Boxed<'static>> {
    FUTURES.with_borrow_mut(|all| (!all.is_empty()).then(|| all.swap_remove(below(all.len()))))
}

/// A waker that meddles when it is cloned, woken or dropped.
fn meddling_waker() -> Waker {
    static TABLE: RawWakerVTable = RawWakerVTable::new(
        |data| (meddle(), RawWaker::new(data, &TABLE)).1,
        |_| meddle(),
        |_| meddle(),
        |_| meddle(),
    );
    // SAFETY: there is no data, and the functions touch only the calling thread's state.
    unsafe { Waker::new(ptr::null(), &TABLE) }
}

fn poll_and_keep(mut future: Boxed<'static>) {
    let ours = recent(&WAKERS).filter(|_| below(2) == 0);
    let waker = ours.unwrap_or_else(meddling_waker);
    if future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
        FUTURES.with_borrow_mut(|all| all.push(future));
    }
}

fn meddle() {
    if FUEL.get() == 0 || DEPTH.get() == 3 || (DEPTH.get() > 0 && below(3) > 0) {
        return;
    }
    FUEL.set(FUEL.get() - 1);
    DEPTH.set(DEPTH.get() + 1);
    let acted = catch_unwind(act);
    DEPTH.set(DEPTH.get() - 1);
    if let (Err(payload), false) = (acted, thread::panicking()) {
        panic::resume_unwind(payload);
    }
}

fn act() {
    let spawner = recent(&SPAWNERS);
    match (below(20), spawner) {
        (0, _) => panic::resume_unwind(Box::new(())),
        (1 | 2, _) => drop(take_future()),
        (12, _) if MAY_FORGET.get() => {
            take_future().into_iter().for_each(|it| FORGOTTEN.with_borrow_mut(|all| all.push(it)))
        }
        (3, _) => recent(&HANDLES).iter().for_each(CancelHandle::cancel),
        (4 | 5, _) => recent(&WAKERS).into_iter().for_each(Waker::wake),
        (6 | 7, _) => poll_and_keep(work(2)),
        (8, Some(spawner)) => _ = spawner.spawn("job", work(1)),
        (9, Some(spawner)) => _ = spawner.spawn_background("job", work(1)),
        (10 | 11, Some(spawner)) => {
            poll_and_keep(Box::pin(async move { _ = spawner.run(work(1)).await }))
        }
        _ => take_future().into_iter().for_each(poll_and_keep),
    }
}

/// Counts as alive, and meddles when it is dropped.
struct Token(Box<u8>);

impl Token {
    fn new() -> Token {
        ALIVE.set(ALIVE.get() + 1);
        Token(Box::new(7))
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        ALIVE.set(ALIVE.get() - 1);
        *self.0 = 0;
        meddle();
    }
}

/// Some future, which keeps a token even after its end. Scopes nest `levels` deep in it.
fn work(levels: u8) -> Boxed<'static> {
    let mut future: Boxed<'static> = Box::pin(async move {
        let (stream, spawner) = (recent(&STREAMS), recent(&SPAWNERS));
        match (below(if levels == 0 { 6 } else { 18 }), stream.zip(spawner)) {
            (0, _) => _ = yield_now().await,
            (1, _) => _ = foreign().await,
            (2, Some((stream, spawner))) => drop(stream.recv(spawner.pool()).await),
            (3, Some((stream, _))) => _ = stream.send_all("x").await,
            (0..6, _) => _ = sleep(TICK * below(3) as u32).await,
            (6, _) => _ = within(TICK, work(levels - 1)).await,
            (7, _) => _ = shield("shield", TICK, failing(levels - 1)).await,
            (8, _) => {
                _ = idle_timeout(TICK, async |idle| {
                    succeed((idle.reset(), work(levels - 1)).1).await
                })
                .await
            }
            (9 | 10, _) => {
                let mut lent = work(levels - 1);
                _ = select! {
                    () = work(levels - 1) => {}, late () => meddle(),
                    _ = some_scope(levels - 1) => {}
                    () = &mut lent => {}
                }
            }
            (11, _) => _ = scope("race").race([0, 1].map(|_| failing(levels - 1))).await,
            (12, _) => _ = scope("batch").collect_all([0, 1].map(|_| failing(levels - 1))).await,
            _ => some_scope(levels - 1).await,
        }
    });
    let token = Token::new();
    Box::pin(poll_fn(move |cx| {
        let _token = &token;
        if !ptr::eq(cx.waker().data(), ptr::null()) {
            WAKERS.with_borrow_mut(|all| all.push(cx.waker().clone()));
        }
        meddle();
        future.as_mut().poll(cx)
    }))
}

async fn succeed(future: impl Future<Output = ()>) -> Outcome {
    Ok(future.await)
}

/// An error that meddles when it is printed or dropped.
struct Meddling(#[expect(dead_code, reason = "it is there to be dropped")] Token);

impl std::fmt::Debug for Meddling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl std::fmt::Display for Meddling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        meddle();
        f.write_str("meddling")
    }
}

impl std::error::Error for Meddling {}

async fn failing(levels: u8) -> Outcome {
    work(levels).await;
    if below(2) == 0 { Ok(()) } else { Err(io::Error::other(Meddling(Token::new()))) }
}

async fn some_scope(levels: u8) {
    let handle = CancelHandle::new();
    HANDLES.with_borrow_mut(|all| all.push(handle.clone()));
    let policy = |failure| {
        meddle();
        if below(2) == 0 { ControlFlow::Break(failure) } else { ControlFlow::Continue(()) }
    };
    let builder = scope("scope").cancel_on(&handle).limit(1 + below(4));
    let _ = builder.supervise(policy, async |s| body(s, levels).await).await;
}

async fn body<'s>(s: &'s Scope<'s, '_, io::Error>, levels: u8) -> Outcome {
    let spawner = s.spawner();
    SPAWNERS.with_borrow_mut(|all| all.push(spawner));
    let owned = s.own(Token::new());
    // It reads what the scope owns when it is dropped, and spawns.
    let borrower = move || {
        let token = Token::new();
        OnDrop(move || {
            assert_eq!((*owned.0, *token.0), (7, 7));
            s.spawn("late", async { Ok(()) });
        })
    };
    for _ in 0..below(6) {
        let (value, fails) = (borrower(), below(6) == 0);
        let task = s.spawn("child", async move {
            work(levels).await;
            // Rust leaks a result if a local's destructor then panics, so the error has no box.
            if fails { Err(io::ErrorKind::Other.into()) } else { Ok(value) }
        });
        match below(8) {
            0 => task.cancel(),
            1 => drop(task.await?),
            2 => drop(s.spawn("keeper", async { Ok(task) })),
            3 => drop(s.spawn_background("joiner", async { Ok(task.await?) })),
            4 => s.defer("defer", TICK, holding(task, succeed(work(0)))),
            5 => s.cancel_children(),
            6 => drop(s.spawn_optional("optional", failing(0))),
            _ => {}
        }
    }
    Ok(())
}

#[test]
fn whatever_user_code_does_from_inside_the_runtime_all_is_dropped_once() {
    in_own_process(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            REAL_PANICS.set(REAL_PANICS.get() + 1);
            print(info);
        }));
        let rounds = ringfence_testkit::seeds(30).end;
        let seeds = Cell::new(0);
        with_every_backend(|builder| {
            for _ in 0..rounds {
                seeds.update(|seed| seed + 1);
                play(builder.clone(), seeds.get());
            }
        });
    });
}

fn play(builder: ringfence::Builder, seed: u64) {
    RANDOM.set(fastrand::Rng::with_seed(seed));
    let runtime = builder.on_report(|_| meddle()).build().unwrap();
    let (one, other) = runtime.block_on(pair());
    STREAMS.set([one, other].map(Rc::new).into());
    FUEL.set(300);
    MAY_FORGET.set(seed.is_multiple_of(2));
    while FUEL.get() > 0 {
        let round = async {
            for _ in 0..20 {
                meddle();
                yield_now().await.unwrap();
            }
            sleep(TICK).await.unwrap();
        };
        let _ = catch_unwind(AssertUnwindSafe(|| runtime.block_on(round)));
        assert_eq!(REAL_PANICS.get(), 0, "in round {seed}");
    }
    runtime.block_on(async { drop((FUTURES.take(), SPAWNERS.take(), STREAMS.take())) });
    drop((HANDLES.take(), WAKERS.take()));
    let left = runtime.block_on(async { stats() });
    if FORGOTTEN.with_borrow(Vec::is_empty) {
        assert_eq!((left.tasks, left.operations, left.buffers), (0, 0, 0), "in round {seed}");
    }
    drop(runtime);
    drop(FORGOTTEN.take());
    assert_eq!((REAL_PANICS.get(), ALIVE.get()), (0, 0), "in round {seed}");
}

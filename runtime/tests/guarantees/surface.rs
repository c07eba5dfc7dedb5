//! The core's signatures and auto traits, which may never change, and the manual's first examples.

use ringfence::buf::{Buf, Pool};
use ringfence::time::{self, timeout};
use ringfence::{
    Builder, CancelHandle, Cancelled, Failure, Runtime, Scope, ScopeBuilder, ScopeError, Task,
    scope,
};
use ringfence_net::{SharedPort, TcpListener, TcpStream, ToSocketAddrs};
use ringfence_testkit::*;
use std::io;
use std::marker::PhantomPinned;
use std::net::{Shutdown, SocketAddr};
use std::ops::{ControlFlow, Deref};
use std::time::{Duration, Instant};

type UserId = u32;

struct Db(String);

impl Db {
    async fn profile(&self, id: UserId) -> io::Result<String> {
        Ok(format!("{} {id}", self.0))
    }

    async fn orders(&self, id: UserId) -> io::Result<Vec<u32>> {
        Ok(vec![id])
    }
}

struct Page {
    profile: String,
    orders: Vec<u32>,
}

const IDLE: Duration = LONG;

async fn build_page(db: &Db, id: UserId) -> Result<Page, ScopeError<io::Error>> {
    scope("page")
        .timeout(Duration::from_millis(200))
        .fail_fast(async |s| {
            let profile = s.spawn("profile", db.profile(id)); // borrows `db`: no Arc, no 'static
            let orders = s.spawn("orders", db.orders(id));
            Ok(Page { profile: profile.await?, orders: orders.await? })
        })
        .await
}

async fn echo(stream: TcpStream, pool: Pool<'_>) -> io::Result<()> {
    while let Some(buf) = timeout(IDLE, stream.recv(pool)).await? {
        stream.send_all(buf).await?;
    }
    Ok(())
}

#[test]
fn the_two_first_examples_run() {
    on_every_backend(async || {
        let page = build_page(&Db("user".into()), 7).await.unwrap();
        assert_eq!((&*page.profile, page.orders), ("user 7", vec![7]));
        let (client, server) = pair().await;
        let echoed = with_pool(async |pool| {
            client.send_all("hello").await?;
            client.shutdown(Shutdown::Write).await?;
            echo(server, pool).await?;
            recv_to_end(&client, pool).await
        });
        assert_eq!(echoed.await, b"hello");
    });
}

/// Each function has a promised signature and forwards to the real one, so compiling is the test.
#[allow(dead_code)]
mod signatures {
    use super::*;

    const _: fn() -> io::Result<Runtime> = Runtime::new;
    const _: fn() -> Builder = Runtime::builder;
    const _: fn(&'static str) -> ScopeBuilder = scope;
    const _: fn(ScopeBuilder, Duration) -> ScopeBuilder = ScopeBuilder::timeout;
    const _: fn(ScopeBuilder, Instant) -> ScopeBuilder = ScopeBuilder::deadline;
    const _: fn(ScopeBuilder, usize) -> ScopeBuilder = ScopeBuilder::limit;
    const _: fn() -> Instant = time::now;
    const _: fn() -> Option<Instant> = time::deadline;
    const _: fn(Cancelled) -> io::Error = From::from;
    const _: fn(ScopeError<io::Error>) -> io::Error = From::from;
    const _: fn(SocketAddr) -> io::Result<TcpListener> = TcpListener::bind;
    const _: fn(&TcpListener) -> io::Result<SocketAddr> = TcpListener::local_addr;
    const _: fn(&TcpStream) -> u64 = TcpStream::bytes_sent;

    fn block_on<F: Future>(runtime: &Runtime, future: F) -> F::Output {
        runtime.block_on::<F>(future)
    }

    async fn fail_fast<'env, T, E: 'env>(
        builder: ScopeBuilder,
        body: impl for<'s> AsyncFnOnce(&'s Scope<'s, 'env, E>) -> Result<T, E>,
    ) -> Result<T, ScopeError<E>> {
        builder.fail_fast::<T, E>(body).await
    }

    async fn supervise<'env, T, E: 'env>(
        builder: ScopeBuilder,
        on_failure: impl FnMut(Failure<E>) -> ControlFlow<Failure<E>>,
        body: impl for<'s> AsyncFnOnce(&'s Scope<'s, 'env, E>) -> Result<T, E>,
    ) -> Result<T, ScopeError<E>> {
        builder.supervise::<T, E>(on_failure, body).await
    }

    fn spawn<'s, T: 's, E>(
        s: &'s Scope<'s, '_, E>,
        name: &'static str,
        child: impl Future<Output = Result<T, E>> + 's,
    ) -> Task<'s, T> {
        s.spawn::<T>(name, child)
    }

    async fn join<T>(task: Task<'_, T>) -> Result<T, Cancelled> {
        task.await
    }

    async fn ready<E>(s: &Scope<'_, '_, E>) -> Result<(), Cancelled> {
        s.cancel_children();
        s.ready().await
    }

    fn own<'s, 'env, T: 'env, E>(s: &'s Scope<'s, 'env, E>, value: T) -> (&'s T, [Pool<'s>; 2]) {
        (s.own::<T>(value), [s.pool(); 2])
    }

    fn errors<E: From<Cancelled>>() {
        let _: fn(&ScopeError<E>) -> &[Failure<E>] = ScopeError::failures;
        let _: fn(ScopeError<E>) -> Vec<Failure<E>> = ScopeError::into_failures;
        let _: fn(&ScopeError<E>) -> Option<&Cancelled> = ScopeError::cancelled;
        let _: fn(ScopeError<E>) -> E = ScopeError::into_cause;
        let _: fn(Cancelled) -> ScopeError<()> = From::from;
    }

    async fn sleep(duration: Duration) -> Result<(), Cancelled> {
        time::sleep(duration).await
    }

    async fn timeout<T, E: From<Cancelled>>(
        budget: Duration,
        future: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        time::timeout::<T, E>(budget, future).await
    }

    async fn within<F: IntoFuture>(budget: Duration, future: F) -> Result<F::Output, Cancelled> {
        time::within::<F>(budget, future).await
    }

    fn bufs(
        vec: Vec<u8>,
        bytes: bytes::Bytes,
        fixed: &'static [u8],
    ) -> [impl Deref<Target = [u8]>; 3] {
        [Buf::from(vec), bytes.into(), fixed.into()]
    }

    async fn accept(listener: &TcpListener) -> io::Result<(TcpStream, SocketAddr)> {
        listener.accept().await
    }

    async fn connect(addr: impl ToSocketAddrs) -> io::Result<TcpStream> {
        TcpStream::connect(addr).await
    }

    async fn recv<'s>(stream: &TcpStream, pool: Pool<'s>) -> io::Result<Option<Buf<'s>>> {
        stream.recv(pool).await
    }

    async fn send_all<'s>(stream: &TcpStream, buf: impl Into<Buf<'s>>) -> io::Result<()> {
        stream.send_all(buf).await
    }

    async fn shutdown(stream: &TcpStream, how: Shutdown) -> io::Result<()> {
        stream.shutdown(how).await
    }
}

#[test]
fn what_belongs_to_a_core_stays_there_and_errors_and_settings_travel() {
    use ringfence::fs::{File, OpenOptions};
    use ringfence::io::{Address, DatagramSocket, Descriptor, Interest, PipeReader, PipeWriter};
    use ringfence_net::{Credentials, Datagram, TcpOptions, UdpOptions, UdpSocket};
    use ringfence_net::{UnixDatagram, UnixListener, UnixStream};
    assert_travels!(false: Runtime, Scope<'_, '_, ()>, Task<'_, ()>, Pool<'_>, Buf<'_>, time::Idle);
    assert_travels!(false: TcpStream, TcpListener, ringfence::io::Socket, ScopeError<std::rc::Rc<()>>);
    assert_travels!(false: UdpSocket, UnixStream, UnixListener, UnixDatagram, Datagram<'_>);
    assert_travels!(false: Descriptor, DatagramSocket, PipeReader, PipeWriter);
    assert_travels!(true: File, OpenOptions, TcpOptions, UdpOptions, Credentials, Address, Interest);
    assert_travels!(true: ringfence_net::SharedUdpPort);
    assert_travels!(true: Cancelled, ScopeError<io::Error>, Failure<io::Error>, ringfence::Report);
    assert_travels!(true: CancelHandle, Builder, ScopeBuilder, SharedPort, ringfence::io::Parts);
    let _: fn(ScopeError<io::Error>) -> Box<dyn std::error::Error + Send + Sync> = From::from;
}

#[test]
fn errors_can_cross_catch_unwind_if_their_contents_can() {
    use ringfence::{Incomplete, QuorumError};
    use std::panic::{RefUnwindSafe, UnwindSafe};
    type Errors =
        (ScopeError<String>, Failure<String>, Incomplete<(), String>, QuorumError<String>);
    assert_eq!([has!(Errors: UnwindSafe), has!(Errors: RefUnwindSafe)], [true; 2]);
}

#[test]
fn sync_stays_on_its_core_and_remote_travels_if_its_messages_do() {
    use ringfence::{remote, sync};
    use std::{cell::Cell, rc::Rc};
    assert_travels!(false: sync::Sender<()>, sync::Receiver<()>, sync::Reservation<'_, ()>);
    assert_travels!(false: sync::OneshotSender<()>, sync::OneshotReceiver<()>, sync::Event);
    assert_travels!(false: sync::Mutex<()>, sync::MutexGuard<'_, ()>, sync::Semaphore, sync::Permit);
    assert_travels!(true: sync::SendError<()>);
    // A message is moved and never shared, so it need not be `Sync`.
    assert_travels!(true: remote::Sender<Cell<()>>, remote::Receiver<Cell<()>>);
    assert_travels!(true: remote::OneshotSender<Cell<()>>, remote::OneshotReceiver<Cell<()>>);
    assert_travels!(true: remote::Reservation<'_, Cell<()>>);
    assert_travels!(false: remote::Sender<Rc<()>>, remote::Receiver<Rc<()>>);
    assert_travels!(false: remote::OneshotSender<Rc<()>>, remote::OneshotReceiver<Rc<()>>);
    assert_travels!(false: remote::Reservation<'_, Rc<()>>);
}

#[test]
fn handles_to_a_scope_stay_on_its_core_unless_they_are_in_a_local() {
    use ringfence::{Local, Spawner, io::PollStream, task::Cancellable};
    assert_travels!(false: Spawner, PollStream, ringfence::io::Datagram<'_>, Cancellable<()>);
    assert_travels!(true: Local<Spawner>, Local<Buf<'_>>);
    let pinned = [has!(Task<'_, PhantomPinned>: Unpin), has!(Local<PhantomPinned>: Unpin)];
    assert_eq!(pinned, [true; 2], "both can be awaited through `&mut`");
}

#[test]
fn what_starts_stops_and_observes_cores_travels() {
    use ringfence::observe::{CoreSnapshot, CoreStatus, Entry, EntryKind, EntryState, Snapshot};
    use ringfence::observe::{Distribution, Metrics, ScopeMetrics, Stats, WaitMetrics};
    use ringfence::observe::{Lifetime, Observer, ObserverBuilder, TaskId, Timeline, TraceId};
    use ringfence::signal::{Signal, Signals};
    use ringfence::{Cores, Driver, DriverChoice, StopFlag, ThreadPool};
    use ringfence::{Fault, Incomplete, Panic, QuorumBuilder, QuorumError, Reason};
    use ringfence::{ReportKind, Restart};
    assert_travels!(true: Cores, Driver, DriverChoice, ThreadPool, StopFlag, Signal, Signals);
    assert_travels!(true: Reason, Panic, Fault<()>, Incomplete<(), ()>, QuorumError<()>, ReportKind);
    assert_travels!(true: QuorumBuilder, Restart, time::Interval, ringfence::sim::Network);
    assert_travels!(true: Observer, ObserverBuilder, Snapshot, CoreSnapshot, CoreStatus, Timeline, Lifetime);
    assert_travels!(true: Entry, EntryKind, EntryState, TaskId, TraceId, ringfence::observe::TraceContext);
    assert_travels!(true: Stats, Metrics, ScopeMetrics, WaitMetrics, Distribution);
}

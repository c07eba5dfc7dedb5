use nix::sys::eventfd::EventFd;
use nix::unistd::{read, write};
use ringfence::io::{Descriptor, Interest};
use ringfence::observe::stats;
use ringfence::scope;
use ringfence::time::timeout;
use ringfence_testkit::*;
use std::cell::RefCell;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::pin::pin;
use std::time::Duration;

/// A type such as a user would build, on the public API alone.
struct Counter(Descriptor);

impl Counter {
    fn new() -> io::Result<Counter> {
        Descriptor::from_fd(EventFd::new()?.into()).map(Counter)
    }

    async fn add(&self, count: u64) -> io::Result<()> {
        self.0.when_ready(Interest::Write, |fd| Ok(write(fd, &count.to_ne_bytes())?)).await?;
        Ok(())
    }

    async fn take(&self) -> io::Result<u64> {
        let mut count = [0; 8];
        self.0.when_ready(Interest::Read, |fd| Ok(read(fd, &mut count)?)).await?;
        Ok(u64::from_ne_bytes(count))
    }
}

#[test]
fn a_users_type_waits_times_out_and_is_woken_from_another_thread() {
    with_real_pools(async |_| {
        let counter = Counter::new()?;
        let error = timeout(SHORT, counter.take()).await.unwrap_err();
        assert_eq!((error.kind(), stats().operations), (ErrorKind::TimedOut, 0));

        let mut take = pin!(counter.take());
        assert!(poll_once(take.as_mut()).await.is_pending());
        let fd = counter.0.as_fd().try_clone_to_owned()?;
        let thread = std::thread::spawn(move || write(fd, &7u64.to_ne_bytes()));
        assert_eq!(take.await?, 7);
        thread.join().unwrap()?;
        Ok(())
    });
}

#[test]
fn a_writer_waits_for_room_while_a_reader_goes_on() {
    with_real_pools(async |_| {
        let counter = Counter::new()?;
        counter.add(u64::MAX - 1).await?;
        let mut add = pin!(counter.add(5));
        assert!(poll_once(add.as_mut()).await.is_pending());
        settle().await?;
        assert_eq!(counter.take().await?, u64::MAX - 1);
        add.await?;
        assert_eq!(counter.take().await?, 5);
        Ok(())
    });
}

#[test]
fn readers_take_turns_and_one_that_gives_up_passes_its_turn_on() {
    with_real_pools(async |_| {
        let (counter, order) = (&Counter::new()?, &RefCell::new(Vec::new()));
        let readers = scope("readers").fail_fast(async |s| {
            let quitter = s.spawn("quitter", async { Ok(timeout(SHORT, counter.take()).await) });
            let readers = [0, 1, 2].map(|reader| {
                s.spawn("reader", async move {
                    let count = counter.take().await?;
                    order.borrow_mut().push((reader, count));
                    Ok(())
                })
            });
            assert_eq!(quitter.await?.unwrap_err().kind(), ErrorKind::TimedOut);
            for (count, reader) in (10..).zip(readers) {
                counter.add(count).await?;
                reader.await?;
            }
            io::Result::Ok(())
        });
        readers.await?;
        assert_eq!(order.take(), [(0, 10), (1, 11), (2, 12)]);
        Ok(())
    });
}

#[test]
fn readiness_lasts_until_it_is_consumed_and_wakes_every_waiter() {
    with_real_pools(async |_| {
        let counter = Counter::new()?;
        let ready = || counter.0.ready(Interest::Read);
        let (mut one, mut other) = (pin!(ready()), pin!(ready()));
        assert!(poll_once(one.as_mut()).await.is_pending());
        assert!(poll_once(other.as_mut()).await.is_pending());
        settle().await?;
        counter.add(1).await?;
        one.await?;
        other.await?;
        ready().await?;
        counter.take().await?;
        assert_eq!(timeout(SHORT, ready()).await.unwrap_err().kind(), ErrorKind::TimedOut);
        Ok(())
    });
}

#[test]
fn a_descriptor_that_is_always_ready_in_vain_causes_no_spin() {
    with_real_pools(async |_| {
        // A regular file is always ready, and epoll refuses to watch one.
        let dir = scratch();
        let file = Descriptor::from_fd(std::fs::File::create(dir.join("file"))?.into())?;
        file.ready(Interest::Write).await?;
        let mut attempts = 0;
        let never = file.when_ready(Interest::Write, |_| -> io::Result<()> {
            attempts += 1;
            Err(ErrorKind::WouldBlock.into())
        });
        let error = timeout(Duration::from_millis(100), never).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(attempts < 25, "{attempts} attempts");
        Ok(())
    });
}

#[test]
fn a_descriptor_dropped_under_a_wait_is_closed_when_the_scope_returns() {
    with_real_pools(async |_| {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let waited = scope("wait").fail_fast(async |_| {
            let ours = Descriptor::from_fd(ours.into())?;
            let mut ready = pin!(ours.ready(Interest::Read));
            assert!(poll_once(ready.as_mut()).await.is_pending());
            io::Result::Ok(settle().await?)
        });
        waited.await?;
        assert_eq!(stats().operations, 0);
        theirs.set_read_timeout(Some(LONG))?;
        assert_eq!((&theirs).read(&mut [0])?, 0);
        Ok(())
    });
}

#[test]
fn the_simulator_refuses_what_it_does_not_have() {
    with_simulator(|builder| {
        run(&builder, async {
            let errors = [
                Counter::new().err(),
                ringfence::io::pipe().err(),
                ringfence::fs::File::create("file").await.unwrap().into_std().err(),
                ringfence_net::UnixListener::bind_addr(&abstract_name()).err(),
                ringfence_net::UnixStream::connect_addr(&abstract_name()).await.err(),
                ringfence_net::UnixStream::pair().err(),
            ];
            assert_eq!(errors.map(|error| Some(error?.kind())), [Some(ErrorKind::Unsupported); 6]);
        })
    });
}

#[test]
fn a_socket_is_not_made_of_another_kind_of_descriptor() {
    let refused = ringfence::io::Socket::from_fd(EventFd::new().unwrap().into()).unwrap_err();
    assert_eq!(refused.raw_os_error(), Some(nix::libc::ENOTSOCK));
    let datagrams = std::os::unix::net::UnixDatagram::unbound().unwrap();
    let refused = ringfence::io::Socket::from_fd(datagrams.into()).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);
}

use crate::cores;
use nix::sys::signal::{SIGHUP, SIGUSR1, SIGUSR2, kill};
use nix::unistd::Pid;
use ringfence::signal::{Signal, Signals};
use ringfence::time::timeout;
use ringfence_testkit::{LONG, SHORT, on_real_backends, with_real_backends};
use std::io;
use std::pin::pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake, Waker};

// Each test has signals of its own, since they are the whole process's. The harness's threads and
// the cores all started before the subscription, and none blocks the signal.
#[test]
fn every_subscriber_gets_its_signals_whatever_threads_came_first() {
    with_real_backends(|builder| {
        let (other, all_wait) = (Signals::new([Signal::User2]).unwrap(), Barrier::new(2));
        let ended = cores(2, builder).run(async |_| -> io::Result<_> {
            let signals = Signals::new([Signal::User1])?;
            timeout(SHORT, signals.recv()).await.unwrap_err();
            for _ in 0..20 {
                if all_wait.wait().is_leader() {
                    kill(Pid::this(), SIGUSR1)?;
                }
                assert_eq!(signals.recv().await?, Signal::User1);
            }
            if all_wait.wait().is_leader() {
                kill(Pid::this(), SIGUSR2)?;
                assert_eq!(other.recv().await?, Signal::User2);
            }
            Ok(())
        });
        ended.unwrap();
    });
}

#[test]
fn a_waker_that_panics_costs_no_other_subscriber_its_signal() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("a waker panics");
        }
    }
    on_real_backends(async || {
        let [first, second] = [(); 2].map(|()| Signals::new([Signal::Hangup]).unwrap());
        let (waiting, waker) = (pin!(first.recv()), Waker::from(Arc::new(Panics)));
        assert!(waiting.poll(&mut Context::from_waker(&waker)).is_pending());
        kill(Pid::this(), SIGHUP).unwrap();
        assert_eq!(timeout(LONG, second.recv()).await.unwrap(), Signal::Hangup);
    });
}

#[test]
fn unread_repeats_merge_and_no_kind_is_lost() {
    use nix::sys::signal::{SIGCHLD, raise};
    ringfence_testkit::in_own_process(|| {
        on_real_backends(async || {
            let [unread, witness] = [(); 2]
                .map(|()| Signals::new([Signal::Child, Signal::User1, Signal::User2]).unwrap());
            // Subscribers are served in order, so what the witness has read, the other has too.
            for raised in [[SIGCHLD; 100].as_slice(), &[SIGUSR1]].concat() {
                raise(raised).unwrap();
                witness.recv().await.unwrap();
            }
            let next = async || timeout(LONG, unread.recv()).await.unwrap();
            assert_eq!([next().await, next().await], [Signal::Child, Signal::User1]);
            raise(SIGCHLD).unwrap();
            raise(SIGUSR2).unwrap();
            let last = [next().await, next().await];
            assert!(last.contains(&Signal::Child) && last.contains(&Signal::User2), "{last:?}");
        });
    });
}

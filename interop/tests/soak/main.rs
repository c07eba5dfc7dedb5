//! The fault soak: a service between real clients and a real nginx, with peers that are slow,
//! half-close or vanish, reloads of nginx, and a stop under load at the end of each round.
//!
//! Every request must get exactly one whole answer, or an error that its client sees without the
//! request having been carried out. Every cleanup must run, and every descriptor must be closed.
//!
//! `RINGFENCE_SOAK_REQUESTS` sets its length. `RINGFENCE_SEED` chooses the settings of each round and
//! what each peer does; the kernel and the other programs decide the timing.

mod ledger;
mod programs;
mod service;
mod sockets;

use fastrand::Rng;
use ledger::{Ledger, Tally};
use ringfence::Builder;
use ringfence_testkit::{
    LONG, Nginx, have_programs, open_descriptors, patterned, with_epoll, with_io_uring,
};
use service::{Service, Target};
use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

/// The lengths of the files that nginx serves.
const SMALL: usize = 300;
const MEDIUM: usize = 40_000;
const LARGE: usize = 3 << 20;

/// The fewest rounds: one for each driver, with and without TLS.
const ROUNDS: usize = 4;
const MOST_IN_A_ROUND: usize = 20_000;

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG, "never: {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn no_request_cleanup_or_descriptor_is_lost_under_faults() {
    let nginx = have_programs(&["curl", "h2load"]).then(|| Nginx::start("")).flatten();
    let Some(nginx) = nginx else { return };
    for size in [SMALL, MEDIUM, LARGE] {
        fs::write(nginx.file(&size.to_string()), patterned(size)).unwrap();
    }
    let drivers = RefCell::new(Vec::new());
    with_io_uring(|builder| drivers.borrow_mut().push(builder));
    with_epoll(|builder| drivers.borrow_mut().push(builder));

    let (seed, wanted) = (setting("RINGFENCE_SEED", 0), setting("RINGFENCE_SOAK_REQUESTS", 2000));
    let (mut rng, mut total) = (Rng::with_seed(seed as u64), Tally::default());
    let (requests, descriptors) =
        ((wanted / ROUNDS).clamp(500, MOST_IN_A_ROUND), open_descriptors());
    for (number, driver) in drivers.take().iter().cycle().enumerate() {
        if number >= ROUNDS && total.requests() >= wanted {
            break;
        }
        print!("seed {seed}, round {number}: ");
        total += round(&nginx, driver, number / 2 % 2 == 1, requests, &mut rng);
        eventually("the descriptors return to their start", || open_descriptors() == descriptors);
        println!("{} requests so far: {total:?}", total.requests());
    }
}

fn round(
    nginx: &Nginx,
    driver: &Builder,
    is_secure: bool,
    requests: usize,
    rng: &mut Rng,
) -> Tally {
    let ledger = Arc::new(Ledger::default());
    let service = Service::start(nginx, driver, is_secure, &ledger, rng);
    let (target, descriptors) = (&service.target, open_descriptors());

    let reloads = [(); 2].map(|()| rng.usize(..requests / 2));
    thread::scope(|threads| {
        start_clients(threads, target, &ledger, requests, rng);
        for after in reloads {
            eventually("requests are served", || ledger.begun() > after);
            nginx.reload();
        }
    });
    // Before the stop, which would close whatever had leaked.
    eventually("every connection closes", || open_descriptors() <= descriptors);

    let (ledger, stop_at) = (&*ledger, ledger.begun() + rng.usize(100..300));
    thread::scope(|threads| {
        for _ in 0..8 {
            threads.spawn(|| sockets::keep_busy(target, ledger));
        }
        threads.spawn(|| programs::h2load_until_stopped(target, ledger));
        eventually("the load builds up", || ledger.begun() > stop_at);
        service.stop();
    });
    let stopped = service.join();
    assert!(stopped.is_clean(), "{stopped}");
    ledger.audit()
}

/// Starts clients that make about `requests` between them.
fn start_clients<'s>(
    threads: &'s thread::Scope<'s, '_>,
    target: &'s Target,
    ledger: &'s Ledger,
    requests: usize,
    rng: &mut Rng,
) {
    for version in [programs::Version::Http1, programs::Version::Http2] {
        threads.spawn(move || programs::h2load(target, ledger, version, requests * 2 / 5));
        threads.spawn(move || programs::curl(target, ledger, version, requests / 40));
    }
    for mut rng in [(); 6].map(|()| rng.fork()) {
        threads.spawn(move || {
            (0..requests / 60).for_each(|_| sockets::visit(target, ledger, &mut rng))
        });
    }
}

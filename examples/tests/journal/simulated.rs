//! Three journals under the faults of a seed.

use crate::api::{Settings, serve};
use crate::client::{Caller, PAUSE, with_caller};
use crate::count;
use crate::durable::Bug;
use ringfence::signal::Signal;
use ringfence::sim::{self, Disk, Faults, Host, Network};
use ringfence::time::{now, sleep, within};
use ringfence::{Cancelled, scope};
use ringfence_net::http::HttpServer;
use ringfence_net::{Server, SharedPort};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// For how long clients write, and faults come and go.
const SPAN: Duration = Duration::from_millis(160);
const CLIENTS: usize = 2;

/// A host and the address of its journal.
fn start(name: String, cores: usize, replicas: &[&str]) -> (Host, String) {
    let replicas = replicas.iter().map(|&it| it.to_owned()).collect();
    let settings = Settings { dir: "/var/journal".into(), replicas, timeout: SPAN };
    let host = sim::host(&name).cores(cores).restart_after(SPAN / 8).start_blocking(move || {
        let server = Server::new(SharedPort::bind(([0; 4], 7000).into())?).stop_on_signals()?;
        serve(server, HttpServer::new(), &settings).map(drop)
    });
    (host, format!("{name}:7000"))
}

/// Sends records of one to three sectors, often in bursts, until it is cancelled.
async fn write(caller: &Caller, leader: &str) -> Result<(), Cancelled> {
    loop {
        let (id, len) = (sim::random(), sim::random() as usize % 150);
        let _ = caller.append(leader, id.to_le_bytes().repeat(len)).await;
        let longest = if sim::random().is_multiple_of(2) { SPAN / 3 } else { SPAN / 100 };
        sleep(longest.mul_f64(sim::random() as f64 / u64::MAX as f64)).await?;
    }
}

/// Returns how many records were acknowledged while the faults lasted.
async fn keeps_its_promises(bug: Option<Bug>) -> usize {
    let name = |name| format!("{}{name}", bug.map_or("", Bug::prefix));
    sim::set_network(Network::new().latency(Duration::from_micros(50)..=Duration::from_millis(2)));
    let ((a, at_a), (b, at_b)) = (start(name("a"), 1, &[]), start(name("b"), 1, &[]));
    let cores = 1 + usize::from(sim::random().is_multiple_of(4));
    let (leader, at_leader) = start(name("leader"), cores, &[&at_a, &at_b]);
    Faults::new().inject(SPAN);
    let mut acknowledged = 0;
    with_caller(async |caller| {
        let clients = scope("clients").fail_fast(async |s| {
            (0..CLIENTS).for_each(|_| drop(s.spawn("client", write(caller, &at_leader))));
            Ok::<(), Cancelled>(())
        });
        let _ = within(SPAN + Duration::from_micros(1), clients).await;
        acknowledged = caller.promised.borrow().len();

        // All lose power at once, and the followers must do without the leader.
        [leader, a, b].into_iter().for_each(Host::crash);
        [a, b].into_iter().for_each(Host::restart);
        let last = caller.promised.borrow().keys().last().copied();
        caller.check(&[&at_a, &at_b], last.unwrap_or(0)).await;

        leader.restart();
        caller.check(&[&at_leader], 0).await;
        let start = now();
        while let Err(refusal) = caller.append(&at_leader, b"last".into()).await {
            assert!(now() - start < 100 * SPAN, "it does not recover: {refusal}");
            sleep(PAUSE).await.unwrap();
        }
        // The checksums are chained, so a follower that has this record has all before it.
        caller.await_copy(&at_a).await;
        caller.await_copy(&at_b).await;
    })
    .await;
    acknowledged
}

#[test]
fn no_acknowledged_record_is_lost_under_random_faults() {
    let (seeds, mut records) = (count("RINGFENCE_SEEDS", 100), 0);
    sim::run(0..seeds, async || records += keeps_its_promises(None).await);
    println!("{seeds} seeds, in which {records} records were acknowledged under faults");
    assert!(records as u64 > 3 * seeds || std::env::var_os("RINGFENCE_SEED").is_some());
}

#[test]
fn a_seed_gives_one_run() {
    let seeds = count("RINGFENCE_SEEDS", 100).div_ceil(10);
    sim::check_replay(0..seeds, async || _ = keeps_its_promises(None).await);
}

fn is_found(bug: Bug) {
    let search = || sim::run(0..1000, async || _ = keeps_its_promises(Some(bug)).await);
    let panic = catch_unwind(AssertUnwindSafe(search)).expect_err("no seed has found the bug");
    let message = panic.downcast::<String>().unwrap();
    assert!(message.contains("is lost"), "{message}");
}

#[test]
fn a_missing_sync_is_found() {
    is_found(Bug::MissingSync);
}

#[test]
fn a_missing_directory_sync_is_found() {
    is_found(Bug::MissingDirectorySync);
}

#[test]
fn an_answer_before_the_quorum_is_found() {
    is_found(Bug::AnswerBeforeQuorum);
}

#[test]
fn a_full_disk_costs_only_the_record_that_does_not_fit() {
    sim::run(0..8, async || {
        let (host, at) = start("alone".into(), 1, &[]);
        host.set_disk(Disk::new().capacity(4096));
        sleep(SPAN).await.unwrap();
        with_caller(async |caller| {
            assert_eq!(caller.append(&at, vec![1; 3000]).await, Ok(1));
            let refusal = caller.append(&at, vec![2; 3000]).await.unwrap_err();
            assert!(refusal.starts_with("507 the disk is full"), "{refusal}");
            assert_eq!(caller.append(&at, vec![3; 500]).await, Ok(2));
            host.set_disk(Disk::new().capacity(0));
            host.restart();
            caller.check(&[&at], 0).await;
        })
        .await;
    });
}

#[test]
fn records_share_a_sync_and_a_stop_waits_for_those_of_every_core() {
    sim::run(0..8, async || {
        let (host, at) = start("alone".into(), 4, &[]);
        sleep(SPAN).await.unwrap();
        host.set_disk(Disk::new().sync_latency(SPAN..=SPAN));
        let (start, clients) = (now(), if sim::random().is_multiple_of(2) { 1 } else { 50 });
        with_caller(async |caller| {
            let all = scope("clients").fail_fast(async |s| {
                for _ in 0..clients {
                    s.spawn("client", async { Ok(caller.append(&at, vec![7]).await.unwrap()) });
                }
                sleep(SPAN / 2).await.map(|()| host.signal(Signal::Terminate))
            });
            all.await.unwrap();
        })
        .await;
        host.wait().await.unwrap();
        assert!(now() - start < 3 * SPAN);
    });
}

//! The program itself, on a real disk.

use crate::client::{Caller, PAUSE, with_caller};
use crate::count;
use crate::format::{HEADER_LEN, MAX_RECORD, OVERHEAD};
use axum::http::Method;
use ringfence::time::sleep;
use ringfence::{Cancelled, Runtime, blocking, scope};
use ringfence_testkit::{patterned, scratch};
use std::cell::Cell;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// A running journal, which gets `SIGKILL` when it is dropped.
struct Journal {
    child: Child,
    at: String,
}

impl Journal {
    /// Returns what it printed, if it does not start.
    fn try_start(listen: &str, dir: &Path, flags: &str) -> Result<Journal, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_journal"));
        command.args(["--listen", listen, "--cores", "2", "--no-pin", "--dir"]).arg(dir);
        command.args(flags.split_whitespace()).env("RUST_LOG", "error");
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let Some(line) = BufReader::new(child.stdout.take().unwrap()).lines().next() else {
            assert!(!child.wait().unwrap().success());
            return Err(io::read_to_string(child.stderr.take().unwrap()).unwrap());
        };
        Ok(Journal { child, at: line.unwrap().strip_prefix("listening on ").unwrap().into() })
    }

    fn start(dir: &Path, flags: &str) -> Journal {
        Journal::try_start("127.0.0.1:0", dir, flags).unwrap()
    }

    fn refusal(dir: &Path, flags: &str) -> String {
        Journal::try_start("127.0.0.1:0", dir, flags).err().expect("it has started")
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

fn run(test: impl AsyncFnOnce(&Caller)) {
    Runtime::new().unwrap().block_on(with_caller(test));
}

/// A journal that is killed, and started again at the same address.
struct Node {
    dir: PathBuf,
    flags: String,
    at: String,
    running: Option<Journal>,
}

impl Node {
    fn start(dir: PathBuf, flags: String) -> Node {
        // Nothing else takes a port of this address while the journal is down.
        let running = Journal::try_start("127.0.0.18:0", &dir, &flags).unwrap();
        Node { dir, flags, at: running.at.clone(), running: Some(running) }
    }

    /// On another thread, so that the clients go on.
    async fn revive(&mut self) {
        let (at, dir, flags) = (self.at.clone(), self.dir.clone(), self.flags.clone());
        let started = blocking("start", move |_| Journal::try_start(&at, &dir, &flags));
        self.running = Some(started.await.unwrap().unwrap());
    }
}

#[test]
fn no_acknowledged_record_is_lost_to_kill_9() {
    let (kills, scratch) = (count("RINGFENCE_KILLS", 12), scratch());
    let [a, b] = ["a", "b"].map(|name| Node::start(scratch.join(name), String::new()));
    let flags = format!("--replica {} --replica {}", a.at, b.at);
    let mut nodes = [Node::start(scratch.join("leader"), flags), a, b];
    let [leader, a, b] = &nodes.each_ref().map(|node| node.at.clone());
    run(async |caller| {
        let sent = Cell::new(0_usize);
        let write = async || -> Result<(), Cancelled> {
            loop {
                let id = sent.replace(sent.get() + 1);
                let record = id.to_le_bytes().repeat([1, 20, 600, 3000][id % 4]);
                if caller.append(leader, record).await.is_err() {
                    sleep(PAUSE / 5).await?;
                }
            }
        };
        let killing = scope("killing").fail_fast(async |s| -> Result<(), Cancelled> {
            (0..4).for_each(|_| drop(s.spawn_background("client", write())));
            let mut done = 0;
            for victims in [&[0][..], &[1], &[0], &[2], &[0, 1, 2], &[1, 2]].iter().cycle() {
                // So that each kill comes while records are on their way.
                let goal = caller.promised.borrow().len() + 5;
                while caller.promised.borrow().len() < goal {
                    sleep(Duration::from_millis(1)).await?;
                }
                victims.iter().for_each(|&index| nodes[index].running = None);
                done += victims.len() as u64;
                if done >= kills {
                    break;
                }
                for &index in *victims {
                    nodes[index].revive().await;
                }
            }
            println!("{done} kills, and {} records acknowledged", caller.promised.borrow().len());
            Ok(())
        });
        killing.await.unwrap();
        nodes.iter_mut().for_each(|node| node.running = None);
        nodes[1].revive().await;
        nodes[2].revive().await;
        caller.check(&[a, b], 0).await;
        nodes[0].revive().await;
        caller.check(&[leader], 0).await;
        caller.await_copy(a).await;
        caller.await_copy(b).await;
    });
}

#[test]
fn records_of_every_size_come_back_and_bad_requests_are_told_why() {
    let scratch = scratch();
    let follower = Journal::start(&scratch.join("follower"), "");
    let leader = Journal::start(&scratch.join("new/leader"), &format!("--replica {}", follower.at));
    run(async |caller| {
        for (index, len) in [0, 1, MAX_RECORD].into_iter().enumerate() {
            assert_eq!(caller.append(&leader.at, patterned(len)).await, Ok(index + 1));
        }
        caller.check(&[&leader.at], 0).await;
        caller.check(&[&follower.at], 0).await;
        let refusal = caller.append(&leader.at, vec![0; MAX_RECORD + 1]).await.unwrap_err();
        assert_eq!(refusal, "413 a record has at most 1048576 bytes: split it\n");
        let refusal = caller.append(&follower.at, vec![1]).await.unwrap_err();
        assert_eq!(refusal, "409 this is a follower: send records to its leader\n");
        for (number, status) in [("0", 404), ("4", 404), ("-1", 400), ("x", 400)] {
            let url = format!("http://{}/records/{number}", leader.at);
            assert_eq!(caller.call(Method::GET, url, ()).await.unwrap().0, status);
        }
    });
    assert!(Journal::refusal(&scratch.join("follower"), "").contains("another journal uses it"));
    assert!(Journal::refusal(&scratch.join("c"), "--replica a:1 --replica a:1").contains("twice"));
}

#[test]
fn a_follower_with_another_log_does_not_count_and_is_not_changed() {
    let scratch = scratch();
    let other = Journal::start(&scratch.join("other"), "");
    run(async |caller| {
        caller.append(&other.at, b"its own".into()).await.unwrap();
        let flags = format!("--replica {} --timeout 300ms", other.at);
        let leader = Journal::start(&scratch.join("leader"), &flags);
        for _ in 0..2 {
            let refusal = caller.append(&leader.at, b"another".into()).await.unwrap_err();
            assert!(refusal.starts_with("503 no majority has record"), "{refusal}");
        }
        caller.check(&[&other.at], 0).await;
        assert_eq!(caller.read(&other.at, 2).await, None);
    });
}

#[test]
fn a_torn_tail_is_cut_off_and_any_other_damage_is_an_error() {
    let scratch = scratch();
    let (dir, path) = (scratch.join("log"), scratch.join("log/records"));
    run(async |caller| {
        let journal = Journal::start(&dir, "");
        for record in ["first", "second"] {
            caller.append(&journal.at, record.into()).await.unwrap();
        }
        let whole = fs::read(&path).unwrap();
        let flipped = |at: usize| {
            let mut bytes = whole.clone();
            bytes[at] ^= 0x40;
            bytes
        };
        fs::write(&path, flipped(whole.len() - 1)).unwrap();
        let url = format!("http://{}/records/2", journal.at);
        let (status, text) = caller.call(Method::GET, url, ()).await.unwrap();
        assert!(status == 500 && String::from_utf8(text).unwrap().contains("record 2 at byte"));
        drop(journal);

        let second = HEADER_LEN + OVERHEAD + "first".len();
        for (bytes, why) in [
            (flipped(0), "does not begin as a journal"),
            (flipped(18), "format version 65"),
            (flipped(HEADER_LEN + 3), "record 1 at byte 46 is damaged"),
            (flipped(second - 1), "record 1 at byte 46 is damaged"),
            (flipped(whole.len() - 1), "record 2 at byte 59 is damaged"),
            (whole[..second].to_vec(), "record 2 at byte 59 is damaged or missing"),
            (whole[..25].to_vec(), "its header is damaged"),
            (Vec::new(), "does not begin as a journal"),
        ] {
            fs::write(&path, &bytes).unwrap();
            let refusal = Journal::refusal(&dir, "");
            assert!(refusal.contains(why) && refusal.contains("restore it"), "{refusal}");
            assert!(fs::read(&path).unwrap() == bytes, "a damaged file was changed");
        }

        for tail in [&[0; 600], &whole[second..whole.len() - 2]] {
            fs::write(&path, [&whole, tail].concat()).unwrap();
            let journal = Journal::start(&dir, "");
            assert_eq!(fs::metadata(&path).unwrap().len(), whole.len() as u64);
            caller.check(&[&journal.at], 0).await;
        }
    });
}

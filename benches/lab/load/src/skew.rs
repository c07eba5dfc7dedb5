//! Heavy clients that all start on one of a server's two threads.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::Target;
use crate::exchange::{connect, date_of_whole};

const CLIENTS: usize = 8;
const WINDOW: Duration = Duration::from_millis(100);
const WINDOWS: u32 = 20;
/// The load is even while neither thread gives more than this share of a window's replies.
const EVEN: f64 = 0.65;

struct Reply {
    /// Since the start.
    at: Duration,
    latency: Duration,
    thread: u8,
}

pub fn run(target: &Target) -> Result<()> {
    let clients = on_first_thread(target.connect)?;
    let start = Instant::now();
    let each = thread::scope(|threads| {
        let spawn = |client| threads.spawn(move || keep_asking(client, start));
        let running = Vec::from_iter(clients.into_iter().map(spawn));
        running.into_iter().map(|it| it.join().expect("it panicked")).collect::<Result<Vec<_>>>()
    })?;
    let replies = Vec::from_iter(each.into_iter().flatten());
    let in_windows = |first: u32, count: u32| {
        replies.iter().filter(move |it| (WINDOW * first..WINDOW * (first + count)).contains(&it.at))
    };
    let busier_share = |first, count| {
        let on_first = in_windows(first, count).filter(|it| it.thread == 0).count();
        let share = on_first as f64 / in_windows(first, count).count() as f64;
        share.max(1.0 - share)
    };
    let even_from = (0..WINDOWS).rev().take_while(|&at| busier_share(at, 1) <= EVEN).last();
    let half = WINDOWS / 2;
    let mut latencies = Vec::from_iter(in_windows(half, half).map(|it| it.latency));
    latencies.sort();
    ensure!(!latencies.is_empty(), "no reply came in the second half");
    let per_second = |first| in_windows(first, half).count() as f64 / (WINDOW * half).as_secs_f64();
    lab::report(&json!({
        "even_after_ms": even_from.map(|at| (WINDOW * at).as_millis() as u64),
        "early_per_second": per_second(0),
        "late_per_second": per_second(half),
        "late_share": busier_share(half, half),
        "late_p99_ms": latencies[latencies.len() * 99 / 100].as_secs_f64() * 1e3,
    }))
}

/// Connects until enough clients were answered by the first thread, and closes the others.
fn on_first_thread(server: SocketAddr) -> Result<Vec<TcpStream>> {
    let (mut chosen, mut others) = (Vec::new(), Vec::new());
    while chosen.len() < CLIENTS {
        ensure!(others.len() < 500, "the first thread takes no more connections");
        let client = connect(server)?;
        if ask(&client, "/thread")? == 0 { chosen.push(client) } else { others.push(client) }
    }
    Ok(chosen)
}

fn keep_asking(client: TcpStream, start: Instant) -> Result<Vec<Reply>> {
    let mut replies = Vec::new();
    while start.elapsed() < WINDOW * WINDOWS {
        let sent = Instant::now();
        let thread = ask(&client, "/work")?;
        replies.push(Reply { at: start.elapsed(), latency: sent.elapsed(), thread });
    }
    Ok(replies)
}

/// The body is one byte: the number of the thread that answered.
fn ask(mut client: &TcpStream, path: &str) -> Result<u8> {
    client.write_all(format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n").as_bytes())?;
    let (mut reply, mut len) = ([0; 512], 0);
    while date_of_whole(&reply[..len])?.is_none() {
        let count = client.read(&mut reply[len..])?;
        ensure!(count > 0, "the server closed the connection before it had answered");
        len += count;
    }
    Ok(reply[len - 1])
}

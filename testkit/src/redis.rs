//! A Redis server for the tests.

use crate::{LONG, Scratch, have_programs, reserve_port, scratch};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// An empty Redis on loopback, which is stopped when this is dropped.
#[derive(Debug)]
pub struct Redis {
    /// Where it listens.
    pub addr: SocketAddr,
    server: Child,
    _dir: Scratch,
}

impl Redis {
    /// Starts it. `None` after skipping the test aloud, if it is not installed.
    pub fn start() -> Option<Redis> {
        have_programs(&["redis-server", "redis-cli"]).then_some(())?;
        let (dir, (_reserved, addr)) = (scratch(), reserve_port());
        let mut server = Command::new("redis-server");
        server.args(["--bind", "127.0.0.1", "--port", &addr.port().to_string(), "--save", ""]);
        let server = server.current_dir(dir.join("")).stdout(Stdio::null()).spawn().unwrap();
        let (mut redis, start) = (Redis { addr, server, _dir: dir }, Instant::now());
        while TcpStream::connect(addr).is_err() {
            let is_starting = redis.server.try_wait().unwrap().is_none() && start.elapsed() < LONG;
            assert!(is_starting, "redis-server did not start");
            thread::sleep(Duration::from_millis(5));
        }
        Some(redis)
    }

    /// What a driver connects to.
    pub fn url(&self) -> String {
        format!("redis://{}", self.addr)
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = (self.server.kill(), self.server.wait());
    }
}

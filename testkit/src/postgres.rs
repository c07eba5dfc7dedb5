//! A Postgres server for the tests.

use crate::{LONG, Scratch, reserve_port, scratch, skip};
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

/// Postgres refuses to run as root.
const NOBODY: u32 = 65_534;

/// An empty Postgres on loopback, which is stopped when this is dropped.
#[derive(Debug)]
pub struct Postgres {
    addr: SocketAddr,
    server: Child,
    _dir: Scratch,
}

impl Postgres {
    /// Starts Debian's. `None` after skipping the test aloud, if it is not installed.
    pub fn start() -> Option<Postgres> {
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let folders = versions.map(|version| version.path().join("bin"));
        let Some(programs) = folders.filter(|folder| folder.join("initdb").exists()).max() else {
            skip("postgresql is not installed");
            return None;
        };
        let (dir, (_reserved, addr)) = (scratch(), reserve_port());
        let is_root = fs::metadata(dir.join("")).unwrap().uid() == 0;
        if is_root {
            chown(dir.join(""), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let command = |name: &str, arguments: &str| {
            let mut command = Command::new(programs.join(name));
            command.args(arguments.split(' ')).current_dir(dir.join(""));
            if is_root {
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };
        let made = command("initdb", "-D data -U test -A trust --no-sync --no-locale").output();
        assert!(made.as_ref().unwrap().status.success(), "{made:?}");

        let at = format!("-h {} -p {}", addr.ip(), addr.port());
        let log = fs::File::create(dir.join("log")).unwrap();
        let mut server =
            command("postgres", &format!("-D data -F {at} --unix_socket_directories="));
        let server = server.stdout(Stdio::null()).stderr(log).spawn().unwrap();
        let (mut is_ready, log) =
            (command("pg_isready", &format!("-q -U test {at}")), dir.join("log"));
        let (mut postgres, start) = (Postgres { addr, server, _dir: dir }, Instant::now());
        while !is_ready.status().unwrap().success() {
            let is_starting =
                postgres.server.try_wait().unwrap().is_none() && start.elapsed() < LONG;
            assert!(is_starting, "{:?}", fs::read_to_string(log));
            thread::sleep(Duration::from_millis(20));
        }
        Some(postgres)
    }

    /// What a driver connects to.
    pub fn url(&self) -> String {
        format!("postgres://test@{}/postgres", self.addr)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Ok(None) = self.server.try_wait() {
            // SAFETY: it takes only integers. This signal ends the server's own children too.
            unsafe { libc::kill(self.server.id() as libc::pid_t, libc::SIGQUIT) };
            let _ = self.server.wait();
        }
    }
}

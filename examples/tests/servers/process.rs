//! Starting a server, and talking to it.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ringfence_testkit::{LONG, with_io_uring};
use socket2::SockRef;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

pub(crate) const ECHO: &str = env!("CARGO_BIN_EXE_echo");
pub(crate) const PROXY: &str = env!("CARGO_BIN_EXE_proxy");

/// For tests in which no connection may time out.
pub(crate) const PATIENT: &str = "--idle-timeout 1h --grace 1h";

pub(crate) fn on_each_driver(test: impl Fn(&str)) {
    with_io_uring(|_| test("io-uring"));
    println!("on epoll");
    test("epoll");
}

/// A running server, which is killed if it is dropped.
pub(crate) struct Process {
    child: Child,
    log: BufReader<ChildStderr>,
    pub(crate) addr: SocketAddr,
    pub(crate) admin: Option<SocketAddr>,
}

impl Process {
    pub(crate) fn start(binary: &str, driver: &str, flags: &str) -> Process {
        Process::start_with(Command::new(binary), driver, flags)
    }

    /// Starts it from a shell: `prelude` ends in `exec`, or in a program that does that.
    pub(crate) fn start_after(prelude: &str, binary: &str, driver: &str, flags: &str) -> Process {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{prelude} \"$@\""), "sh", binary]);
        Process::start_with(shell, driver, flags)
    }

    fn start_with(mut command: Command, driver: &str, flags: &str) -> Process {
        command
            .args(["--listen", "127.0.0.1:0", "--driver", driver])
            .args(flags.split_whitespace());
        command.env_remove("RUST_LOG").stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let log = BufReader::new(child.stderr.take().unwrap());
        let mut process = Process { child, log, addr: ringfence_testkit::ANY_PORT, admin: None };
        let mut line = || lines.next().expect("the server exited").unwrap();
        process.addr = line().strip_prefix("listening on ").unwrap().parse().unwrap();
        assert!(line().starts_with(&format!("driver: {driver} (")));
        process.admin = flags
            .contains("--admin")
            .then(|| line().strip_prefix("admin on ").unwrap().parse().unwrap());
        process
    }

    pub(crate) fn connect(&self) -> TcpStream {
        patient(TcpStream::connect(self.addr).unwrap())
    }

    /// A connection that has had an echo.
    pub(crate) fn served(&self) -> TcpStream {
        let client = self.connect();
        assert_echoes(&client);
        client
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Reads the log up to a line that has `text`.
    pub(crate) fn await_log(&mut self, text: &str) {
        let mut lines = (&mut self.log).lines();
        assert!(lines.any(|line| line.unwrap().contains(text)), "{text:?} was never logged");
    }

    /// Waits for it to exit with 0, and returns the rest of its log.
    pub(crate) fn exit(mut self) -> String {
        eventually("the server exits", || self.child.try_wait().unwrap().is_some());
        let log = io::read_to_string(&mut self.log).unwrap();
        assert_eq!(self.child.wait().unwrap().code(), Some(0), "{log}");
        log
    }

    pub(crate) fn proc(&self, path: &str) -> String {
        format!("/proc/{}/{path}", self.child.id())
    }

    /// The number after `key` in one of its files in `/proc`.
    pub(crate) fn figure(&self, file: &str, key: &str) -> u64 {
        let text = fs::read_to_string(self.proc(file)).unwrap();
        let rest = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub(crate) fn descriptors(&self) -> usize {
        fs::read_dir(self.proc("fd")).unwrap().count()
    }

    /// The directory in `/proc` of each core's thread.
    pub(crate) fn cores(&self) -> Vec<String> {
        let is_core = |task: &String| {
            let name = fs::read_to_string(self.proc(&format!("{task}/comm"))).unwrap_or_default();
            name.trim().strip_prefix("ringfence-").is_some_and(|n| n.parse::<u16>().is_ok())
        };
        let tasks = fs::read_dir(self.proc("task")).unwrap();
        let tasks = tasks.map(|task| format!("task/{}", task.unwrap().file_name().display()));
        tasks.filter(is_core).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub(crate) fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(LONG)).unwrap();
    stream.set_write_timeout(Some(LONG)).unwrap();
    stream
}

pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG, "never: {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub(crate) fn assert_echoes(mut client: &TcpStream) {
    client.write_all(b"ping").unwrap();
    let mut answer = [0; 4];
    client.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"ping");
}

pub(crate) fn assert_closed(mut stream: &TcpStream) {
    let read = stream.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(read, Ok(0) | Err(io::ErrorKind::ConnectionReset)), "{read:?}");
}

pub(crate) fn reset(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

/// Writes without ever reading, until the other side pushes back.
pub(crate) fn flood(mut stream: &TcpStream) {
    stream.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let block = vec![0; 1 << 20];
    assert!((0..256).any(|_| stream.write_all(&block).is_err()), "256 MiB were swallowed");
}

//! Programs that others wrote, as peers for the tests.

use crate::{ANY_PORT, LONG, Scratch, scratch, skip};
use socket2::{Domain, Socket, Type};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

/// Whether all of `programs` are installed. If not, the test is skipped aloud.
pub fn have_programs(programs: &[&str]) -> bool {
    let missing = programs.iter().find(|name| program(name).arg("-v").output().is_err());
    missing.inspect(|name| skip(&format!("{name} is not installed"))).is_none()
}

/// Debian installs nginx where only root's `PATH` looks.
fn program(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap_or_default()));
    command
}

/// Runs a command that must succeed, and returns what it printed. Its words are split at spaces.
pub fn output_of(line: &str) -> String {
    let mut words = line.split_whitespace();
    let output = program(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A port that nobody else is given, and that refuses until another socket listens on it.
pub fn reserve_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).and(socket.bind(&ANY_PORT.into())).unwrap();
    let addr = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, addr)
}

/// An nginx on loopback, which is stopped when this is dropped.
#[derive(Debug)]
pub struct Nginx {
    /// Speaks HTTP/1.1.
    pub plain: SocketAddr,
    /// Speaks HTTP/2 without TLS.
    pub plain_http2: SocketAddr,
    /// Speaks both over TLS.
    pub secure: SocketAddr,
    master: Child,
    dir: Scratch,
}

impl Nginx {
    /// Starts it with `directives` in its one `server` block, and its defaults for the rest. `None`
    /// after skipping the test aloud, if it is not installed.
    pub fn start(directives: &str) -> Option<Nginx> {
        have_programs(&["nginx", "openssl"]).then_some(())?;
        let (dir, reserved) = (scratch(), [(); 3].map(|()| reserve_port()));
        let [plain, plain_http2, secure] = reserved.each_ref().map(|(_, addr)| *addr);
        let root = dir.join("").display().to_string();
        output_of(&format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
             -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:false \
             -out {root}cert -keyout {root}key"
        ));
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|kind| format!("{kind}_temp_path {root};")).concat();
        // Only root is told `user`, and its workers could not read the directory otherwise.
        let config = format!(
            "daemon off; user root; pid {root}pid; events {{ worker_connections 1000; }}
            http {{ access_log off; {temporary} server {{
                listen {plain}; listen {plain_http2} http2; listen {secure} ssl http2; root {root};
                ssl_certificate {root}cert; ssl_certificate_key {root}key;
                {directives}
            }} }}"
        );
        fs::write(dir.join("conf"), config).unwrap();
        let master = control(&dir).spawn().unwrap();
        let (mut nginx, start) =
            (Nginx { plain, plain_http2, secure, master, dir }, Instant::now());
        while !nginx.file("pid").exists() || TcpStream::connect(secure).is_err() {
            let is_starting = nginx.master.try_wait().unwrap().is_none() && start.elapsed() < LONG;
            assert!(is_starting, "{:?}", fs::read_to_string(nginx.file("log")));
            thread::sleep(Duration::from_millis(5));
        }
        Some(nginx)
    }

    /// A path in the directory that it serves. `cert` and `key` there are for `localhost` and
    /// 127.0.0.1.
    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Has it replace its worker, as after a change to its configuration.
    pub fn reload(&self) {
        assert!(control(&self.dir).args(["-s", "reload"]).status().unwrap().success());
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        // Killing the master would leave its workers.
        if !control(&self.dir).args(["-s", "stop"]).status().is_ok_and(|it| it.success()) {
            let _ = self.master.kill();
        }
        let _ = self.master.wait();
    }
}

fn control(dir: &Scratch) -> Command {
    let mut command = program("nginx");
    command.arg("-e").arg(dir.join("log")).arg("-p").arg(dir.join("")).args(["-c", "conf"]);
    command.stderr(Stdio::null());
    command
}

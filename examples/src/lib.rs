//! The flags and the start-up that the example servers share.

mod admin;

use clap::error::ErrorKind;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use ringfence::observe::Observer;
use ringfence::{Cores, Driver, DriverChoice, Runtime, core_index};
use ringfence_net::{Server, Stopped, TcpOptions};
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

/// The flags of every server. Put them in a `clap` parser with `#[command(flatten)]`.
#[derive(clap::Args, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Server")]
pub struct ServerFlags {
    /// The address to listen on; port 0 takes any that is free
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7000", allow_hyphen_values = true)]
    pub listen: SocketAddr,

    /// How many cores to serve on [default: all that are allowed]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub cores: Option<NonZeroUsize>,

    /// Do not tie each core's thread to one CPU, as is done unless there is a CPU quota
    #[arg(long)]
    pub no_pin: bool,

    /// auto, io-uring or epoll [default: $RINGFENCE_DRIVER, or else auto]
    #[arg(long, allow_hyphen_values = true)]
    pub driver: Option<Driver>,

    /// Look for work this long before sleeping, such as 50us: less latency for more CPU
    #[arg(long, value_name = "TIME", value_parser = spin, allow_hyphen_values = true)]
    pub spin: Option<Duration>,

    /// Close a connection that has had no traffic for this long
    #[arg(long, value_name = "TIME", default_value = "5s")]
    #[arg(value_parser = duration, allow_hyphen_values = true)]
    pub idle_timeout: Duration,

    /// The most connections that are served at once, on all cores together; more wait
    /// [default: 100000, or as many as there are descriptors for]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub max_connections: Option<NonZeroUsize>,

    /// How long open connections may go on after SIGTERM or SIGINT; a second signal ends it
    #[arg(long, value_name = "TIME", default_value = "10s")]
    #[arg(value_parser = duration, allow_hyphen_values = true)]
    pub grace: Duration,

    /// Serve /tasks, /tasks.json and /metrics here, with no authentication, and log stalls
    #[arg(long, value_name = "ADDR", allow_hyphen_values = true)]
    pub admin: Option<SocketAddr>,
}

impl ServerFlags {
    /// Sets up logging, raises the descriptor limit, catches the signals and binds the port. If a
    /// flag is bad it exits with 2 before all that. Once every core listens, the server prints its
    /// address and then the driver.
    pub fn start(&self) -> io::Result<Server> {
        self.start_with_upstreams(0)
    }

    /// Like [`start`](Self::start), for a server that opens this many connections for each client.
    pub fn start_with_upstreams(&self, upstreams: usize) -> io::Result<Server> {
        let observer = self.admin.map(|_| admin::observer());
        let cores = self.cores(observer.as_ref());
        log_to_stderr();
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            log::warn!("cannot raise the descriptor limit: {error}");
        }
        let port = TcpOptions::new().nodelay(true).bind_shared(self.listen);
        let port = port.map_err(|error| cannot_listen("--listen", self.listen, &error))?;
        let fitting = || Server::connections_that_fit(1 + upstreams).min(100_000);
        let mut server = Server::new(port)
            .cores(cores)
            .max_connections(self.max_connections.map_or_else(fitting, NonZeroUsize::get))
            .grace(self.grace)
            .stop_on_signals()?;
        let (addr, mut admin_line) = (server.local_addr(), String::new());
        if let Some((addr, observer)) = self.admin.zip(observer) {
            let listener =
                TcpListener::bind(addr).map_err(|error| cannot_listen("--admin", addr, &error))?;
            admin_line = format!("admin on {}\n", listener.local_addr()?);
            server =
                server.on_core_start(move |service| admin::start(service, &listener, &observer));
        }
        Ok(server.on_core_start(move |_| {
            if core_index() == Some(0) {
                let driver = DriverChoice::current();
                let banner = format!("listening on {addr}\ndriver: {driver}\n{admin_line}");
                // Nobody need be reading this.
                let _ = io::stdout().write_all(banner.as_bytes());
            }
            Ok(())
        }))
    }

    fn cores(&self, observer: Option<&Observer>) -> Cores {
        let count = self.cores.map_or_else(Cores::allowed, NonZeroUsize::get);
        let (most, remedy) =
            if self.no_pin { (4096, "") } else { (Cores::allowed(), ", or add --no-pin") };
        if count > most {
            let message =
                format!("invalid value '{count}' for '--cores <N>': use at most {most}{remedy}\n");
            clap::Error::raw(ErrorKind::ValueValidation, message).exit();
        }
        let mut runtime = Runtime::builder().spin(self.spin.unwrap_or_default());
        if let Some(driver) = self.driver {
            runtime = runtime.driver(driver);
        }
        if let Some(observer) = observer {
            runtime = runtime.observer(observer);
        }
        Cores::new().count(count).pin(!self.no_pin && has_its_cpus_to_itself()).runtime(runtime)
    }
}

/// A quota that allows fewer CPUs than the affinity mask means that others share them. Processes
/// that pinned would then all choose the same ones.
fn has_its_cpus_to_itself() -> bool {
    sched_getaffinity(Pid::this()).is_ok_and(|mask| {
        (0..CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true)).count() == Cores::allowed()
    })
}

fn cannot_listen(flag: &str, addr: SocketAddr, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {flag} on {addr}: {error}"))
}

/// Sends the runtime's reports and all else that is logged to stderr. `RUST_LOG=debug` adds the
/// error of each connection.
pub fn log_to_stderr() {
    // It fails only if the program has a logger already.
    let _ = env_logger::try_init_from_env(env_logger::Env::new().default_filter_or("info"));
}

/// Says on stderr how a server ended. The exit code is 0 if it was stopped, and 1 if it failed.
pub fn finish(ended: io::Result<Stopped>) -> ExitCode {
    let (line, code) = match ended {
        Ok(stopped) => (stopped.to_string(), ExitCode::SUCCESS),
        Err(error) => (format!("error: {error}"), ExitCode::FAILURE),
    };
    let _ = writeln!(io::stderr(), "{line}");
    code
}

/// Parses a flag's value as a time that is longer than zero.
pub fn duration(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    time.ok_or_else(|| "use a time above zero with its unit, such as 250ms or 5s".to_owned())
}

fn spin(text: &str) -> Result<Duration, String> {
    let time = duration(text).ok().filter(|&time| time <= Duration::from_secs(1));
    time.ok_or_else(|| "use a time above zero and up to 1s, such as 50us".to_owned())
}

/// Checks that a flag's value is `HOST:PORT`, where the host is a name or an address.
pub fn host_and_port(text: &str) -> Result<String, String> {
    let is_name = |host: &str| {
        host.starts_with(|first: char| first.is_ascii_alphanumeric())
            && host.chars().all(|each| each.is_ascii_alphanumeric() || "-._".contains(each))
    };
    let valid = text.rsplit_once(':').is_some_and(|(host, port)| {
        port.parse::<u16>().is_ok_and(|port| port > 0)
            && (is_name(host) || text.parse::<SocketAddr>().is_ok())
    });
    let remedy = "use HOST:PORT, such as localhost:7000, 127.0.0.1:7000 or [::1]:7000";
    valid.then(|| text.to_owned()).ok_or_else(|| remedy.to_owned())
}

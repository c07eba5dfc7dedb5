//! Each step of the tutorial does what the page says, when it is driven as the page drives it.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ringfence_testkit::{LONG, Postgres, have_programs, reserve_port};
use std::io::{BufRead, BufReader, Lines};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

const PAGE: &str = include_str!("../../docs/tutorial.md");
const ADDRESS: &str = "127.0.0.1:8080";

struct Step {
    number: usize,
    address: SocketAddr,
    server: Child,
    printed: Lines<BufReader<ChildStdout>>,
}

fn program(number: usize) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tutorial"));
    command.env("STEP", number.to_string());
    command
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

impl Step {
    fn start(number: usize, database: Option<&Postgres>) -> Option<Step> {
        have_programs(&["curl"]).then_some(())?;
        let ((_reserved, address), mut command) = (reserve_port(), program(number));
        command.envs(database.map(|it| ("DATABASE_URL", it.url())));
        let mut server = command.arg(address.to_string()).stdout(Stdio::piped()).spawn().unwrap();
        let printed = BufReader::new(server.stdout.take().unwrap()).lines();
        let step = Step { number, address, server, printed };
        eventually(|| TcpStream::connect(address).is_ok());
        Some(step)
    }

    fn curl(&self, arguments: &str) -> Command {
        let mut command = Command::new("curl");
        let arguments = arguments.replace(ADDRESS, &self.address.to_string());
        command.args(["--silent", "--noproxy", "*"]).args(arguments.split(' '));
        command
    }

    fn answer(&self, arguments: &str) -> String {
        String::from_utf8(self.curl(arguments).output().unwrap().stdout).unwrap()
    }

    /// Runs the commands that the page shows in this step, until each prints what the page says. On a
    /// busy machine a deadline may pass that usually does not.
    fn check_transcript(&self) {
        let section = PAGE.split(&format!("\n## {}. ", self.number)).nth(1).unwrap();
        let transcript = section.split("```console\n").nth(1).unwrap().split("```").next().unwrap();
        assert!(transcript.starts_with("$ curl "));
        for exchange in transcript.split("$ curl ").skip(1) {
            let (arguments, expected) = exchange.split_once('\n').unwrap();
            eventually(|| self.answer(arguments) == expected);
        }
    }

    fn await_line(&mut self, start: &str) {
        assert!(self.printed.any(|line| line.unwrap().starts_with(start)), "{start}");
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        _ = self.server.kill();
        _ = self.server.wait();
    }
}

#[test]
fn the_server_answers_and_stops_at_ctrl_c() {
    let Some(mut step) = Step::start(1, None) else { return };
    step.check_transcript();
    kill(Pid::from_raw(step.server.id() as i32), Signal::SIGINT).unwrap();
    step.await_line("stopped");
    assert!(step.server.wait().unwrap().success());
}

#[test]
fn the_page_goes_without_reviews_and_not_without_stock() {
    Step::start(2, None).iter().for_each(Step::check_transcript);
}

#[test]
fn an_item_is_put_back_at_the_deadline_and_when_the_client_leaves() {
    let Some(mut step) = Step::start(3, None) else { return };
    step.check_transcript();
    step.await_line("put back piano");
    let mut client = step.curl(&format!("-X POST {ADDRESS}/buy/piano")).spawn().unwrap();
    step.await_line("hold piano");
    client.kill().and_then(|()| client.wait()).unwrap();
    step.await_line("put back piano");
}

#[test]
fn the_database_answers_and_under_overload_the_excess_is_refused() {
    let Some(database) = Postgres::start().filter(|_| have_programs(&["wrk"])) else { return };
    Step::start(4, Some(&database)).iter().for_each(Step::check_transcript);

    let Some(step) = Step::start(5, Some(&database)) else { return };
    let tea = format!("{ADDRESS}/prices/tea");
    eventually(|| step.answer(&tea) == "tea: $3\n");
    let url = format!("http://{}/prices/tea", step.address);
    let mut load = Command::new("wrk");
    let mut load =
        load.args(["-c", "800", "-d", "60", &url]).stdout(Stdio::null()).spawn().unwrap();
    eventually(|| step.answer(&tea).contains("overloaded"));
    load.kill().and_then(|()| load.wait()).unwrap();
    eventually(|| step.answer(&tea) == "tea: $3\n");
}

#[test]
fn the_shop_survives_a_simulated_partition() {
    let output = program(6).output().unwrap();
    assert_eq!(output.stdout, b"100 seeds passed\n", "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_task_tree_shows_what_the_page_waits_for() {
    let Some(step) = Step::start(7, None) else { return };
    let mut client = step.curl(&format!("{ADDRESS}/items/piano")).spawn().unwrap();
    eventually(|| {
        let tree = step.answer(&format!("{ADDRESS}/tasks"));
        print!("{tree}");
        tree.contains("stock: waiting, at sleep") && !tree.contains("price:")
    });
    client.kill().and_then(|()| client.wait()).unwrap();
}

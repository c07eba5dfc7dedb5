//! The `orders` example on a real Postgres and a real Redis, with curl and tungstenite in front.

use crate::process::{PATIENT, Process, eventually, on_each_driver};
use nix::sys::signal::Signal;
use ringfence_testkit::{Postgres, Redis, have_programs, output_of, reserve_port};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use tungstenite::protocol::frame::coding::CloseCode;
use tungstenite::{Message, WebSocket};

const ORDERS: &str = env!("CARGO_BIN_EXE_orders");

const TEA: &str = r#"{"item":"tea","quantity":2}"#;
const FIRST: &str = r#"{"id":1,"item":"tea","quantity":2}"#;

fn stores() -> Option<(Postgres, Redis)> {
    have_programs(&["curl", "psql"]).then_some(())?;
    Postgres::start().zip(Redis::start())
}

/// A server with no orders.
fn orders(driver: &str, postgres: &Postgres, redis: &Redis, flags: &str) -> Process {
    sql(postgres, "drop table if exists orders");
    redis_cli(redis, "flushall");
    let stores = format!("--postgres {} --redis {}", postgres.url(), redis.url());
    Process::start(ORDERS, driver, &format!("{PATIENT} --cores 2 --no-pin {stores} {flags}"))
}

fn psql(postgres: &Postgres) -> Command {
    let mut psql = Command::new("psql");
    psql.args(["-XqAt", &postgres.url()]);
    psql
}

fn sql(postgres: &Postgres, query: &str) -> String {
    let output = psql(postgres).args(["-c", query]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn redis_cli(redis: &Redis, command: &str) -> String {
    output_of(&format!("redis-cli -u {} {command}", redis.url())).trim().to_owned()
}

/// The status, a space and the body.
fn curl(server: &Process, path: &str, flags: &str) -> String {
    let line = "curl -qsS --noproxy * -m 60 -w %{http_code}";
    let output = output_of(&format!("{line} {flags} http://{}{path}", server.addr));
    let (body, status) = output.split_at(output.len() - 3);
    format!("{status} {body}")
}

fn get(server: &Process, path: &str) -> String {
    curl(server, path, "")
}

fn post(server: &Process, json: &str) -> String {
    curl(server, "/orders", &format!("-H content-type:application/json -d {json}"))
}

fn asked(server: &Process, path: &str) -> TcpStream {
    let mut client = server.connect();
    write!(client, "GET {path} HTTP/1.1\r\nhost: test\r\n\r\n").unwrap();
    client
}

/// Makes every query of the table wait, until this is dropped.
struct TableLock(Child);

impl TableLock {
    fn take(postgres: &Postgres) -> TableLock {
        let mut psql = psql(postgres).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(psql.stdin.as_ref().unwrap(), "begin; lock orders; select 1;").unwrap();
        BufReader::new(psql.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        TableLock(psql)
    }
}

impl Drop for TableLock {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn until_queries_wait(postgres: &Postgres, count: &str) {
    let waiting = "select count(*) from pg_stat_activity where wait_event_type = 'Lock'";
    eventually(&format!("{count} queries wait"), || sql(postgres, waiting) == count);
}

#[test]
fn orders_are_stored_cached_and_summed_and_bad_ones_are_refused() {
    let Some((postgres, redis)) = stores() else { return };
    on_each_driver(|driver| {
        let server = orders(driver, &postgres, &redis, "--timeout 1h --hedge 1h");
        assert_eq!(post(&server, TEA), format!("201 {FIRST}"));
        assert!(post(&server, r#"{"item":"');--\"","quantity":1}"#).starts_with("201"));
        assert!(post(&server, TEA).starts_with("201"));
        let totals = r#"200 [{"item":"tea","quantity":4},{"item":"');--\"","quantity":1}]"#;
        assert_eq!(get(&server, "/report"), totals);

        assert_eq!(get(&server, "/orders/1"), format!("200 {FIRST}"));
        assert_eq!(redis_cli(&redis, "get order:1"), FIRST);
        let lock = TableLock::take(&postgres);
        assert_eq!(get(&server, "/orders/1"), format!("200 {FIRST}"));
        drop(lock);

        assert_eq!(get(&server, "/orders/9"), "404 there is no such order");
        assert!(get(&server, "/orders/tea").starts_with("400"));
        assert!(post(&server, r#"{"item":"\u0000","quantity":1}"#).starts_with("422 give an item"));
        assert!(post(&server, r#"{"item":"tea","quantity":0}"#).starts_with("422 give a quantity"));
        assert!(post(&server, &"1".repeat(5000)).starts_with("413"));
        server.signal(Signal::SIGTERM);
        let log = server.exit();
        assert!(!log.contains("ERROR") && !log.contains("WARN"), "{log}");
    });
}

#[test]
fn listeners_on_every_core_hear_of_an_order_and_are_sent_away_at_a_stop() {
    let Some((postgres, redis)) = stores() else { return };
    on_each_driver(|driver| {
        let server = orders(driver, &postgres, &redis, "--timeout 1h");
        let url = format!("ws://{}/ws", server.addr);
        // So many that both cores have some.
        let mut sockets: Vec<WebSocket<_>> =
            (0..32).map(|_| tungstenite::client(&url, server.connect()).unwrap().0).collect();
        let mut events = BufReader::new(asked(&server, "/events")).lines().map(Result::unwrap);
        assert_eq!(events.next().unwrap(), "HTTP/1.1 200 OK");

        post(&server, TEA);
        assert_eq!(events.find(|line| line.starts_with("data")).unwrap(), format!("data: {FIRST}"));
        sockets.iter_mut().for_each(|it| assert_eq!(it.read().unwrap(), Message::text(FIRST)));

        server.signal(Signal::SIGTERM);
        assert!(events.any(|line| line == "0"), "the stream has its last chunk");
        for mut socket in sockets {
            let Ok(Message::Close(Some(farewell))) = socket.read() else { panic!("no farewell") };
            assert_eq!(farewell.code, CloseCode::Again);
        }
        drop(events);
        server.exit();
    });
}

#[test]
fn a_deadline_and_a_client_that_leaves_stop_the_query() {
    let Some((postgres, redis)) = stores() else { return };
    on_each_driver(|driver| {
        let mut server = orders(driver, &postgres, &redis, "--timeout 1h --pool 1");
        let lock = TableLock::take(&postgres);
        let leaving = asked(&server, "/report");
        until_queries_wait(&postgres, "1");
        drop(leaving);
        until_queries_wait(&postgres, "0");

        assert!(curl(&server, "/report", "-H grpc-timeout:500m").starts_with("504"));
        server.await_log("504 Gateway Timeout");
        until_queries_wait(&postgres, "0");
        drop(lock);
        assert_eq!(get(&server, "/report"), "200 []");
    });
}

#[test]
fn postgres_answers_while_redis_hangs_or_is_down() {
    on_each_driver(|driver| {
        let Some((postgres, redis)) = stores() else { return };
        let server = orders(driver, &postgres, &redis, "--timeout 1h");
        post(&server, TEA);
        redis_cli(&redis, "client pause 3600000");
        assert_eq!(get(&server, "/orders/1"), format!("200 {FIRST}"));
        drop(redis);
        assert_eq!(get(&server, "/orders/1"), format!("200 {FIRST}"));
    });
}

#[test]
fn lost_connections_are_replaced_and_a_database_that_is_down_gives_503() {
    on_each_driver(|driver| {
        let Some((postgres, redis)) = stores() else { return };
        let server = orders(driver, &postgres, &redis, "--timeout 3s");
        eventually("it has served", || get(&server, "/report") == "200 []");
        let others = "from pg_stat_activity where usename = 'test' and pid <> pg_backend_pid()";
        sql(&postgres, &format!("select pg_terminate_backend(pid, 60000) {others}"));
        eventually("it serves again", || get(&server, "/report") == "200 []");

        drop(postgres);
        assert_eq!(get(&server, "/orders/1"), "503 the database is down or busy; try later");
    });
}

#[test]
fn a_store_that_is_down_at_the_start_is_named_without_its_password() {
    let Some(postgres) = Postgres::start() else { return };
    let (_reserved, down) = reserve_port();
    let redis = format!("redis://:secret@{down}");
    for (postgres, expected) in [
        (format!("postgres://test:secret@{down}/db"), format!("cannot use Postgres at {down}: ")),
        (postgres.url(), format!("cannot use Redis at {down}: ")),
        ("secret".to_owned(), "bad --postgres".to_owned()),
    ] {
        let flags = ["--postgres", &postgres, "--redis", &redis];
        let output = Command::new(ORDERS).args(flags).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(error.contains(&expected) && !error.contains("secret"), "{error}");
        assert_eq!(output.status.code(), Some(1));
    }
}

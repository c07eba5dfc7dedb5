use crate::process::{PATIENT, Process, assert_closed, eventually, flood, on_each_driver};
use nix::sys::signal::Signal;
use ringfence_testkit::skip;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;

fn start(driver: &str, flags: &str) -> Process {
    Process::start(env!("CARGO_BIN_EXE_cache"), driver, &format!("{PATIENT} --no-pin {flags}"))
}

fn request(words: &[&str]) -> String {
    let body: String = words.iter().map(|word| value(word)).collect();
    format!("*{}\r\n{body}", words.len())
}

fn value(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

#[track_caller]
fn exchange(mut client: &TcpStream, requests: &str, replies: &str) {
    client.write_all(requests.as_bytes()).unwrap();
    let mut got = vec![0; replies.len()];
    client.read_exact(&mut got).unwrap();
    assert_eq!(String::from_utf8_lossy(&got), replies);
}

/// The first line of the reply.
fn ask(mut client: &TcpStream, words: &[&str]) -> String {
    client.write_all(request(words).as_bytes()).unwrap();
    BufReader::new(client).lines().next().unwrap().unwrap()
}

/// What one of Redis's own programs prints, or `None` after skipping aloud.
fn redis(program: &str, server: &Process, arguments: &str) -> Option<String> {
    let mut command = Command::new(program);
    command.args(["-h", "127.0.0.1", "-p", &server.addr.port().to_string()]);
    let output = match command.args(arguments.split(' ')).output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            skip(&format!("{program} is not installed"));
            return None;
        }
        output => output.unwrap(),
    };
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    Some(String::from_utf8(output.stdout).unwrap())
}

#[test]
fn redis_cli_sets_gets_and_deletes() {
    let server = start("epoll", "--cores 2");
    for (command, reply) in [
        ("PING", "PONG"),
        ("set a 1", "OK"),
        ("SET b 2 EX 3600", "OK"),
        ("GET b", "\"2\""),
        ("DEL a b c a", "(integer) 2"),
        ("GET a", "(nil)"),
    ] {
        let Some(said) = redis("redis-cli", &server, &format!("--no-raw {command}")) else {
            return;
        };
        assert_eq!(said.trim(), reply);
    }
}

#[test]
fn redis_benchmark_runs_without_a_warning() {
    on_each_driver(|driver| {
        let server = start(driver, "--cores 2");
        let arguments = "--csv -t ping,set,get -n 2000 -c 8 -P 16 -r 100";
        let Some(table) = redis("redis-benchmark", &server, arguments) else { return };
        let tests: Vec<_> = table.lines().filter_map(|line| line.split('"').nth(1)).collect();
        assert_eq!(tests, ["test", "PING_INLINE", "PING_MBULK", "SET", "GET"]);
        assert_eq!(ask(&server.connect(), &["DEL", "key:000000000007"]), ":1");
    });
}

#[test]
fn a_pipeline_across_shards_is_answered_in_order_on_any_connection() {
    on_each_driver(|driver| {
        let server = start(driver, "--cores 3");
        // Large enough that each shard is visited several times for one batch of GETs.
        let entries: Vec<_> =
            (0..100).map(|n| (format!("k{n}"), format!("{n}\r\n").repeat(2000))).collect();
        let sets: String = entries.iter().map(|(key, text)| request(&["SET", key, text])).collect();
        exchange(&server.connect(), &sets, &"+OK\r\n".repeat(100));
        let gets: String =
            entries.iter().map(|(key, _)| format!("GET {key}\r\nECHO {key}\n")).collect();
        let replies: String = entries.iter().map(|(key, text)| value(text) + &value(key)).collect();
        for _ in 0..6 {
            exchange(&server.connect(), &gets, &replies);
        }
        let requests = "DEL k1 k2 k3 none\r\nGET k1\r\n\r\n*0\r\nSET k1 x\r\nGET k1\r\n";
        exchange(&server.connect(), requests, ":3\r\n$-1\r\n+OK\r\n$1\r\nx\r\n");
    });
}

#[test]
fn a_request_may_be_split_anywhere() {
    let server = start("epoll", "--cores 1");
    let (client, whole) = (server.connect(), request(&["ECHO", "a\r\nb"]));
    for at in 0..whole.len() {
        exchange(&client, &format!("PING\r\n{}", &whole[..at]), "+PONG\r\n");
        exchange(&client, &whole[at..], &value("a\r\nb"));
    }
}

#[test]
fn a_key_expires_unless_it_was_set_again() {
    let server = start("epoll", "--cores 2");
    let client = server.connect();
    let requests = "SET kept 1 PX 1\r\nSET kept 2\r\nSET late 3 EX 3600\r\nSET gone 4 px 20\r\n";
    exchange(&client, requests, &"+OK\r\n".repeat(4));
    eventually("the key expires", || ask(&server.connect(), &["GET", "gone"]) == "$-1");
    exchange(&client, "DEL gone\r\nGET kept\r\nGET late\r\n", ":0\r\n$1\r\n2\r\n$1\r\n3\r\n");
}

#[test]
fn a_full_shard_refuses_and_keeps_what_it_has_until_room_is_freed() {
    let server = start("epoll", "--cores 1 --max-memory 1");
    let (client, big) = (server.connect(), "x".repeat(600_000));
    assert_eq!(ask(&client, &["SET", "a", &big]), "+OK");
    assert_eq!(ask(&client, &["SET", "b", "old"]), "+OK");
    assert!(ask(&client, &["SET", "b", &big]).starts_with("-OOM"));
    exchange(&client, "GET b\r\n", &value("old"));
    assert_eq!(ask(&client, &["SET", "a", &big, "PX", "1"]), "+OK");
    eventually("the expired key makes room", || ask(&client, &["SET", "b", &big]) == "+OK");
}

#[test]
fn a_bad_command_is_an_error_and_the_connection_goes_on() {
    let server = start("epoll", "--cores 1");
    let client = server.connect();
    for (words, error) in [
        (&["NO\r\n+OK"][..], "unknown command"),
        (&["GET"], "wrong number"),
        (&["SET", "k", "v", "EX"], "syntax error"),
        (&["SET", "k", "v", "NX"], "syntax error"),
        (&["SET", "k", "v", "EX", "0"], "invalid expire"),
        (&["SET", "k", "v", "PX", "-1"], "invalid expire"),
        (&["SET", "k", "v", "EX", "18446744073709551615"], "invalid expire"),
    ] {
        let reply = ask(&client, words);
        assert!(reply.starts_with(&format!("-ERR {error}")), "{words:?}: {reply}");
    }
    exchange(&client, "GET k\r\nQUIT\r\nPING\r\n", "$-1\r\n+OK\r\n");
    assert_closed(&client);
}

#[test]
fn malformed_input_is_named_after_the_earlier_replies_and_closes_the_connection() {
    let server = start("epoll", "--cores 1");
    let two_halves = request(&["SET", &"k".repeat(600_000)]).replace("*2", "*3") + "$600000\r\n";
    for (input, why) in [
        ("*x\r\n", "invalid length"),
        ("*1\r\n$-1\r\n", "invalid length"),
        (&format!("*{}", "0".repeat(100)), "invalid length"),
        ("*1025\r\n", "a request is limited to 1024 words"),
        ("*1\r\n$18446744073709551615\r\n", "a request is limited to 1 MiB"),
        (&two_halves, "a request is limited to 1 MiB"),
        ("*1\r\n$2\r\nPING\r\n", "a word is not of its stated length"),
        (&"*1\r\n".repeat(4000), "expected '$'"),
        (&"a".repeat(5000), "an inline command is limited to 4 KiB"),
        ("POST / HTTP/1.1\r\n\r\nSET k v\r\n", "this is not an HTTP server"),
    ] {
        let client = server.connect();
        let replies = format!("$-1\r\n-ERR Protocol error: {why}\r\n");
        exchange(&client, &format!("GET k\r\n{input}"), &replies);
        assert_closed(&client);
    }
    assert_eq!(ask(&server.connect(), &["GET", "k"]), "$-1");
}

#[test]
fn a_client_that_asks_for_a_gigabyte_and_reads_nothing_costs_little() {
    let server = start("epoll", "--cores 2");
    let client = server.connect();
    assert_eq!(ask(&client, &["SET", "k", &"x".repeat(1_000_000)]), "+OK");
    let before = server.figure("status", "VmHWM:");
    exchange(&client, &"GET k\r\n".repeat(1000), "$1000000\r\n");
    flood(&client);
    assert_eq!(ask(&server.connect(), &["DEL", "k"]), ":1");
    assert!(server.figure("status", "VmHWM:") - before < 32 << 10);
}

#[test]
fn stopping_closes_idle_connections_and_finishes_a_request_on_every_shard() {
    on_each_driver(|driver| {
        let server = start(driver, "--cores 3");
        let (idle, busy) = (server.connect(), server.connect());
        let keys: Vec<_> = (0..50).map(|n| n.to_string()).collect();
        let sets: String = keys.iter().map(|key| format!("SET {key} v\r\n")).collect();
        exchange(&idle, &sets, &"+OK\r\n".repeat(50));
        exchange(&busy, "PING\r\nDEL ", "+PONG\r\n");
        server.signal(Signal::SIGTERM);
        assert_closed(&idle);
        drop(idle);
        eventually("every listener closes", || TcpStream::connect(server.addr).is_err());
        exchange(&busy, &format!("{}\r\n", keys.join(" ")), ":50\r\n");
        assert_closed(&busy);
        let log = server.exit();
        assert!(log.contains("connections forced: 0"), "{log}");
    });
}

#[test]
fn the_handshakes_of_client_libraries_succeed_and_change_to_resp3() {
    let greeting = |start: &str, version: u8| {
        let texts = ["server", "ringfence-cache", "version", "6.0.0", "proto"].map(value).concat();
        let more = ["mode", "standalone", "role", "master", "modules"].map(value).concat();
        format!("{start}\r\n{texts}:{version}\r\n{more}*0\r\n")
    };
    on_each_driver(|driver| {
        let server = start(driver, "--cores 2");
        let client = server.connect();
        // Each of redis-py, ioredis and node-redis begins with these, and goes on if the last fails.
        let opening =
            "GET k\r\nhello 3\r\nCLIENT SETINFO LIB-NAME x\r\nclient setinfo LIB-VER 1\r\n";
        exchange(&client, opening, &format!("$-1\r\n{}+OK\r\n+OK\r\n", greeting("%6", 3)));
        assert!(ask(&client, &["CLIENT", "MAINT_NOTIFICATIONS", "ON"]).starts_with("-ERR unknown"));
        let info = "# Server\r\nredis_version:6.0.0\r\n\r\n# Persistence\r\nloading:0\r\n";
        exchange(&client, "info\r\nSELECT 0\r\nGET k\r\n", &format!("{}+OK\r\n_\r\n", value(info)));
        exchange(&client, "CONFIG GET save\r\n", &format!("%1\r\n{}{}", value("save"), value("")));

        assert!(ask(&client, &["HELLO", "4"]).starts_with("-NOPROTO"));
        assert!(ask(&client, &["HELLO", "2", "AUTH", "a", "b"]).contains("no authentication"));
        exchange(&client, "HELLO\r\n", &greeting("%6", 3));
        exchange(&client, "HELLO 2 SETNAME x\r\nGET k\r\n", &(greeting("*12", 2) + "$-1\r\n"));
    });
}

#[test]
fn nothing_is_carried_out_after_a_refused_transaction_or_database() {
    let server = start("epoll", "--cores 1");
    let requests = "MULTI\r\nSET k v\r\nEXEC\r\nPING\r\nSELECT 1\r\nSET k v\r\n";
    let replies = pipeline(server.connect(), requests);
    let kinds: Vec<_> = replies.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(kinds, ["-ERR", "-ERR", "-EXECABORT", "+PONG", "-ERR"]);
    assert_eq!(ask(&server.connect(), &["GET", "k"]), "$-1");
}

#[test]
fn keys_and_values_of_every_length_around_a_block_come_back_whole() {
    let server = start("epoll", "--cores 1");
    let client = server.connect();
    let text =
        |len: usize| (0..len).map(|at| char::from(b'a' + (at % 23) as u8)).collect::<String>();
    for round in 0..3 {
        let value_for = |len: usize| text((len * 7 + round * 101) % 400);
        let sets: String =
            (0..400).map(|len| request(&["SET", &text(len), &value_for(len)])).collect();
        exchange(&client, &sets, &"+OK\r\n".repeat(400));
        let gets: String = (0..400).map(|len| request(&["GET", &text(len)])).collect();
        exchange(&client, &gets, &(0..400).map(|len| value(&value_for(len))).collect::<String>());
    }
}

#[test]
fn refilling_with_values_of_changing_sizes_stays_within_half_again_the_cap() {
    const CAP: usize = 48 << 20;
    on_each_driver(|driver| {
        let server = start(driver, &format!("--cores 2 --max-memory {}", CAP >> 20));
        let before = server.figure("status", "VmHWM:");
        for size in [700, 3_000, 14_000, 60_000, 1_500] {
            let (client, text) = (server.connect(), "x".repeat(size));
            let keys = || (0..CAP / (size + 256)).map(|n| format!("{size}:{n}"));
            let sets = keys().map(|key| request(&["SET", &key, &text]));
            // The few that stay would pin the memory around them.
            let doomed = keys().enumerate().filter(|(n, _)| n % 16 > 0);
            let requests = sets.chain(doomed.map(|(_, key)| request(&["DEL", &key])));
            let replies = pipeline(client, &(requests.collect::<String>() + "QUIT\r\n"));
            assert!(replies.matches("+OK").count() > keys().count() / 2, "it was hardly filled");
        }
        let grown = (server.figure("status", "VmHWM:") - before) << 10;
        assert!(grown < CAP as u64 * 3 / 2, "{} MiB", grown >> 20);
    });
}

/// Writes all of `requests` before it reads, and then reads to the end.
fn pipeline(mut client: TcpStream, requests: &str) -> String {
    client.write_all(requests.as_bytes()).unwrap();
    io::read_to_string(client).unwrap()
}

#[test]
fn half_a_million_requests_may_be_written_before_any_reply_is_read() {
    on_each_driver(|driver| {
        let server = start(driver, "--cores 2");
        let (client, key, text) = (server.connect(), "a-key-of-some-length", "x".repeat(50));
        assert_eq!(ask(&client, &["SET", key, &text]), "+OK");
        let replies = pipeline(client, &(request(&["GET", key]).repeat(500_000) + "QUIT\r\n"));
        assert!(replies == value(&text).repeat(500_000) + "+OK\r\n");
    });
}

#[test]
fn a_pipeline_past_the_limit_gets_whole_replies_and_then_an_error_that_names_the_limit() {
    on_each_driver(|driver| {
        let (server, text) = (start(driver, "--cores 1"), "x".repeat(1000));
        let requests = request(&["ECHO", &text]).repeat(80_000) + "SET late 1\r\n";
        let replies = pipeline(server.connect(), &requests);
        let rest = replies.trim_start_matches(&value(&text));
        assert!(rest.starts_with("-ERR") && rest.contains("24 MiB") && rest.lines().count() == 1);
        assert_eq!(ask(&server.connect(), &["GET", "late"]), "$-1");
    });
}

//! The gateway between programs that we did not write: curl, h2load and wrk in front, nginx behind.

use crate::process::{PATIENT, PROXY, Process, assert_closed, on_each_driver, patient};
use nix::sys::signal::Signal;
use ringfence_testkit::{ANY_PORT, Nginx, have_programs, output_of, reserve_port};
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

const GATEWAY: &str = env!("CARGO_BIN_EXE_gateway");

const PAGE: &str = r#"{"a":"first","b":"a \"quoted\"\nline"}"#;

/// The body, then the HTTP version and the status, with `|` between.
fn curl(arguments: &str) -> String {
    output_of(&format!(
        "curl -qsS --noproxy * -m 60 -w |%{{http_version}}|%{{http_code}} {arguments}"
    ))
}

fn nginx() -> Option<Nginx> {
    let nginx = Nginx::start(
        r#"location /a { return 200 "first"; }
        location /b { return 200 'a "quoted"\nline'; }
        location = /binary {}
        location /moved { return 302 /a; }
        location /seen { return 200 "$server_protocol $http_grpc_timeout"; }"#,
    )?;
    fs::write(nginx.file("most"), vec![b'x'; 1 << 20]).unwrap();
    fs::write(nginx.file("more"), vec![b'x'; (1 << 20) + 1]).unwrap();
    fs::write(nginx.file("binary"), [0xff]).unwrap();
    Some(nginx)
}

/// The flags of a gateway whose page is [`PAGE`].
fn page(nginx: &Nginx) -> String {
    let (plain, port) = (nginx.plain, nginx.plain.port());
    format!("--upstream a=http://{plain}/a --upstream b=http://localhost:{port}/b")
}

fn gateway(driver: &str, flags: &str) -> Process {
    Process::start(GATEWAY, driver, &format!("{PATIENT} --timeout 1h {flags}"))
}

/// Accepts the gateway's connection, and reads the head of its request.
fn asked(upstream: &TcpListener) -> TcpStream {
    let stream = patient(upstream.accept().unwrap().0);
    assert!(BufReader::new(&stream).lines().any(|line| line.unwrap().is_empty()));
    stream
}

#[test]
fn curl_gets_the_page_from_nginx_in_every_protocol() {
    let (true, Some(nginx)) = (have_programs(&["curl"]), nginx()) else { return };
    let [cert, key] = ["cert", "key"].map(|name| nginx.file(name).display().to_string());
    on_each_driver(|driver| {
        let plain = gateway(driver, &page(&nginx));
        let url = format!("http://{}", plain.addr);
        assert_eq!(curl(&format!("{url}/hello")), "Hello, World!|1.1|200");
        assert_eq!(curl(&format!("{url}/page")), format!("{PAGE}|1.1|200"));
        assert_eq!(curl(&format!("--http2-prior-knowledge {url}/page")), format!("{PAGE}|2|200"));

        let secure =
            gateway(driver, &format!("{} --tls-cert {cert} --tls-key {key}", page(&nginx)));
        let url = format!("--cacert {cert} https://localhost:{}/page", secure.addr.port());
        assert_eq!(curl(&format!("--http1.1 {url}")), format!("{PAGE}|1.1|200"));
        assert_eq!(curl(&url), format!("{PAGE}|2|200"));

        let upstream = format!("--upstream seen=https://localhost:{}/seen", nginx.secure.port());
        let to_secure = gateway(driver, &format!("{upstream} --upstream-roots {cert}"));
        let seen = curl(&format!("-H grpc-timeout:90S http://{}/page", to_secure.addr));
        let left = seen.strip_prefix(r#"{"seen":"HTTP/2.0 "#).and_then(|rest| rest.split_once('u'));
        assert!((1..90_000_000).contains(&left.expect(&seen).0.parse().unwrap()), "{seen}");
    });
}

#[test]
fn an_upstream_that_fails_is_named_in_a_502() {
    let (true, Some(nginx)) = (have_programs(&["curl"]), nginx()) else { return };
    let (_held, refusing) = reserve_port();
    let silent = TcpListener::bind(ANY_PORT).unwrap();
    let (plain, silent_addr) = (nginx.plain, silent.local_addr().unwrap());
    on_each_driver(|driver| {
        for (url, why) in [
            (format!("{plain}/none"), "404"),
            (format!("{plain}/moved"), "302"),
            (format!("{plain}/more"), "limit of 1048576 bytes"),
            (format!("{plain}/binary"), "utf-8"),
            (format!("{refusing}"), "refused"),
        ] {
            let flags = format!("--upstream slow=http://{silent_addr} --upstream bad=http://{url}");
            let gateway = gateway(driver, &flags);
            let reply = curl(&format!("http://{}/page", gateway.addr));
            assert!(reply.starts_with("`bad`") && reply.contains(why), "{reply}");
            assert!(reply.ends_with("|502"), "{reply}");
        }
        let most = gateway(driver, &format!("--upstream most=http://{plain}/most"));
        assert!(curl(&format!("http://{}/page", most.addr)).ends_with("|200"));
    });
}

#[test]
fn the_deadline_is_a_504_and_a_malformed_one_a_400() {
    if !have_programs(&["curl"]) {
        return;
    }
    let silent = TcpListener::bind(ANY_PORT).unwrap();
    let upstream = format!("--upstream silent=http://{}", silent.local_addr().unwrap());
    on_each_driver(|driver| {
        let hasty =
            Process::start(GATEWAY, driver, &format!("{PATIENT} {upstream} --timeout 20ms"));
        assert!(curl(&format!("http://{}/page", hasty.addr)).ends_with("|504"));
        let gateway = gateway(driver, &upstream);
        let ask = |budget| curl(&format!("-H grpc-timeout:{budget} http://{}/page", gateway.addr));
        assert!(ask("20m").ends_with("|504"));
        assert!(ask("soon").ends_with("|400"));
    });
}

#[test]
fn a_client_that_leaves_closes_the_upstream_and_one_that_stays_is_answered_after_sigterm() {
    on_each_driver(|driver| {
        let upstream = TcpListener::bind(ANY_PORT).unwrap();
        let mut gateway =
            gateway(driver, &format!("--upstream a=http://{}", upstream.local_addr().unwrap()));
        let request = |mut client: TcpStream| {
            client.write_all(b"GET /page HTTP/1.1\r\nhost: test\r\n\r\n").unwrap();
            (client, asked(&upstream))
        };
        let (leaver, backend) = request(gateway.connect());
        drop(leaver);
        assert_closed(&backend);

        let (idle, (client, mut backend)) = (gateway.connect(), request(gateway.connect()));
        gateway.signal(Signal::SIGTERM);
        gateway.await_log("stopping");
        assert_closed(&idle);
        backend.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nlate").unwrap();
        assert!(io::read_to_string(client).unwrap().ends_with(r#"{"a":"late"}"#));
        assert!(gateway.exit().contains("forced: 0"));
    });
}

#[test]
fn h2load_and_wrk_see_no_error() {
    let (true, Some(nginx)) = (have_programs(&["h2load", "wrk"]), nginx()) else { return };
    on_each_driver(|driver| {
        let gateway = gateway(driver, &page(&nginx));
        for protocol in ["", "--h1"] {
            let report = output_of(&format!(
                "h2load {protocol} -n 300 -c 4 -m 8 http://{}/page",
                gateway.addr
            ));
            assert!(report.contains("300 succeeded") && report.contains("300 2xx"), "{report}");
        }
        let report =
            output_of(&format!("wrk -t 1 -c 8 -d 1 --timeout 60 http://{}/page", gateway.addr));
        assert!(report.contains(" requests in "), "{report}");
        assert!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "{report}");
        gateway.signal(Signal::SIGTERM);
        assert!(gateway.exit().contains("forced: 0"));
    });
}

#[test]
fn a_bad_url_or_certificate_is_an_error_before_it_listens() {
    for (flags, why) in [
        ("--upstream orders", "NAME=URL"),
        ("--upstream a=localhost:1", "not absolute"),
        ("--upstream a=ftp://localhost", "scheme"),
        ("--upstream a=http://localhost:99999", "port"),
        ("--upstream a=http://localhost:1 --upstream a=http://localhost:2", "twice"),
        ("--upstream a=https://localhost:1 --upstream-roots /no/roots", "/no/roots"),
        ("--tls-cert /no/cert --tls-key /no/key", "/no/cert"),
        ("--tls-cert /no/cert", "--tls-key"),
    ] {
        let mut command = Command::new(GATEWAY);
        let output =
            command.args(["--listen", "127.0.0.1:0"]).args(flags.split(' ')).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && output.stdout.is_empty(), "{flags}");
        assert!(error.contains(why), "{flags}: {error}");
    }
}

#[test]
fn with_more_clients_than_descriptors_the_excess_waits_and_all_are_served() {
    let (true, Some(nginx)) = (have_programs(&["h2load"]), nginx()) else { return };
    on_each_driver(|driver| {
        let limited = |binary, flags: String| {
            let flags = format!("--no-pin --cores 2 {PATIENT} {flags}");
            Process::start_after("ulimit -n 128; exec", binary, driver, &flags)
        };
        let gateway = limited(GATEWAY, format!("--timeout 1h {}", page(&nginx)));
        let proxy = limited(PROXY, format!("--upstream {}", nginx.plain));
        for url in [format!("{}/page", gateway.addr), format!("{}/a", proxy.addr)] {
            let report = output_of(&format!("h2load --h1 -n 600 -c 200 http://{url}"));
            assert!(report.contains("600 succeeded") && report.contains("600 2xx"), "{report}");
        }
    });
}

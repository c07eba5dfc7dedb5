//! `--admin`.

use crate::process::{ECHO, PATIENT, PROXY, Process, eventually, on_each_driver, patient};
use nix::sys::signal::Signal;
use std::io::{self, Write};
use std::net::TcpStream;

fn get(server: &Process, path: &str) -> String {
    let mut stream = patient(TcpStream::connect(server.admin.unwrap()).unwrap());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    io::read_to_string(stream).unwrap()
}

#[test]
fn the_pages_show_the_connections_and_do_not_hold_up_a_shutdown() {
    on_each_driver(|driver| {
        let echo =
            Process::start(ECHO, driver, &format!("{PATIENT} --cores 1 --admin 127.0.0.1:0"));
        let clients = [echo.served(), echo.served(), echo.served()];
        eventually("all three wait", || {
            get(&echo, "/tasks").contains("progress_timeout x3: waiting, kernel recv")
        });
        assert!(get(&echo, "/tasks.json").contains(r#""name":"connection""#));
        // Three clients, and the one that asks.
        let children = "\nringfence_scope_active_children{core=\"0\",scope=\"connections\"} 4\n";
        eventually("they are counted", || get(&echo, "/metrics").contains(children));
        assert!(get(&echo, "/other").contains(" 404 "));

        let _idle_admin_client = TcpStream::connect(echo.admin.unwrap()).unwrap();
        drop(clients);
        echo.signal(Signal::SIGTERM);
        assert!(echo.exit().contains("connections forced: 0"));
    });
}

#[test]
fn every_server_has_them_for_every_core() {
    for (binary, flags) in [(PROXY, "--upstream 127.0.0.1:1"), (env!("CARGO_BIN_EXE_gateway"), "")]
    {
        let server = Process::start(
            binary,
            "epoll",
            &format!("{flags} --cores 2 --no-pin --admin 127.0.0.1:0"),
        );
        eventually("both answer", || {
            get(&server, "/metrics")
                .contains("ringfence_core_up{core=\"0\"} 1\nringfence_core_up{core=\"1\"} 1\n")
        });
    }
}

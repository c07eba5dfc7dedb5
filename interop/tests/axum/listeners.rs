//! Serving on a listener that exists already.

use crate::*;
use axum::routing::get;
use ringfence_net::{TcpListener, UnixListener};
use ringfence_testkit::scratch;
use tokio::net::UnixStream;

#[test]
fn a_unix_listener_is_served_with_its_backlog_and_closed_at_the_stop() {
    as_main(async |cores| {
        let dir = scratch();
        let path = dir.join("socket");
        let server =
            Server::from_listener(UnixListener::bind(&path).unwrap()).unwrap().cores(cores);
        let (stop, http) = (server.stop_handle(), HttpServer::new());
        let mut clients = Vec::new();
        for _ in 0..50 {
            clients.push(UnixStream::connect(&path).await.unwrap());
            ask(clients.last_mut().unwrap(), "/", "").await;
        }
        let stopped =
            beside(http.serve_router(server, Router::new().route("/", get("hi"))), async {
                for client in clients {
                    assert_eq!(reply(client).await, (200, "hi".to_owned()));
                    stop.stop();
                }
            });
        assert!(stopped.await.is_clean());
        assert!(UnixStream::connect(&path).await.is_err());
    });
}

/// As systemd does, which keeps the socket open between two runs of a service.
#[test]
fn an_inherited_listener_keeps_its_clients_between_two_servers() {
    as_main(async |cores| {
        let kept = std::net::TcpListener::bind(ANY_PORT).unwrap();
        for run in ["first", "second"] {
            let early = asked(kept.local_addr().unwrap(), "/", "").await;
            let inherited = TcpListener::from_std(kept.try_clone().unwrap()).unwrap();
            let server = Server::from_listener(inherited).unwrap().cores(cores.clone());
            let (addr, stop, http) = (server.local_addr(), server.stop_handle(), HttpServer::new());
            beside(http.serve_router(server, Router::new().route("/", get(run))), async {
                assert_eq!(reply(early).await.1, run);
                assert_eq!(fetch(addr, "/").await.1, run);
                stop.stop();
            })
            .await;
            // A core that had made it blocking could have hung the other.
            assert!(socket2::SockRef::from(&kept).nonblocking().unwrap());
        }
    });
}

use ringfence::observe::stats;
use ringfence::scope;
use ringfence::time::timeout;
use ringfence_net::SharedPort;
use ringfence_testkit::*;
use std::io::{self, ErrorKind};
use std::net::Shutdown;

#[test]
fn a_timed_out_recv_has_left_the_kernel_and_the_stream_goes_on() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let exchange = scope("exchange").fail_fast(async |s| -> io::Result<()> {
            let error = timeout(SHORT, server.recv(s.pool())).await.unwrap_err();
            assert_eq!((error.kind(), stats().operations), (ErrorKind::TimedOut, 0));
            s.spawn("client", async {
                client.send_vectored(["he", "llo"]).await?;
                client.shutdown(Shutdown::Write).await
            });
            assert_eq!(&*server.read_exact(s.pool(), 5).await?, b"hello");
            assert!(server.recv(s.pool()).await?.is_none());
            Ok(())
        });
        exchange.await.unwrap();
    });
}

#[test]
fn a_second_server_on_a_shared_port_is_refused() {
    let port = SharedPort::bind(ANY_PORT).unwrap();
    let _listeners = [port.listener().unwrap(), port.listener().unwrap()];
    assert_eq!(SharedPort::bind(port.local_addr()).unwrap_err().kind(), ErrorKind::AddrInUse);
}

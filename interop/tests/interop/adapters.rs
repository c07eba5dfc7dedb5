//! Codecs and TLS, unchanged, over an adapter.

use crate::fixtures::{TLS, in_service};
use futures_util::future::join;
use futures_util::{SinkExt, StreamExt};
use ringfence::Spawner;
use ringfence::time::{timeout, within};
use ringfence_net::Adapter;
use ringfence_net::tls::{self, tokio_rustls};
use ringfence_testkit::{SHORT, on_every_backend, pair};
use std::io::ErrorKind;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};
use tokio_util::codec::{Framed, LinesCodec};

async fn adapters(scope: &Spawner) -> (Adapter, Adapter) {
    let (client, server) = pair().await;
    (Adapter::new(client, scope).linger(SHORT), Adapter::new(server, scope))
}

async fn tls_pair(scope: &Spawner) -> (client::TlsStream<Adapter>, server::TlsStream<Adapter>) {
    let (client, server) = adapters(scope).await;
    let name = "127.0.0.1".try_into().unwrap();
    let (client, server) = join(
        TlsConnector::from(Arc::new(TLS.1.clone())).connect(name, client),
        TlsAcceptor::from(Arc::new(TLS.0.clone())).accept(server),
    )
    .await;
    (client.unwrap(), server.unwrap())
}

#[test]
fn a_tokio_codec_keeps_half_a_frame_across_a_timeout() {
    on_every_backend(async || {
        in_service(async |scope| {
            let (client, server) = adapters(scope).await;
            let [mut client, mut server] =
                [client, server].map(|io| Framed::new(io, LinesCodec::new()));
            client.get_mut().write_all(b"first ").await.unwrap();
            within(SHORT, server.next()).await.unwrap_err();
            client.send("line").await.unwrap();
            drop(client);
            assert_eq!(server.map(Result::unwrap).collect::<Vec<_>>().await, ["first line"]);
        })
        .await;
    });
}

#[test]
fn the_futures_traits_read_write_and_close() {
    use futures_util::io::{AsyncBufReadExt, AsyncReadExt as Read, AsyncWriteExt as Write};
    on_every_backend(async || {
        in_service(async |scope| {
            let (mut client, mut server) = adapters(scope).await;
            Write::write_all(&mut client, b"one\ntwo").await.unwrap();
            Write::close(&mut client).await.unwrap();
            let (mut line, mut rest) = (String::new(), String::new());
            server.read_line(&mut line).await.unwrap();
            Read::read_to_string(&mut server, &mut rest).await.unwrap();
            assert_eq!((&*line, &*rest), ("one\n", "two"));
        })
        .await;
    });
}

#[test]
fn a_mebibyte_over_tls_ends_with_close_notify() {
    let sent: Vec<u8> = (0..1 << 20).map(|n| (n % 251) as u8).collect();
    on_every_backend(async || {
        in_service(async |scope| {
            let ((mut client, mut server), mut received) = (tls_pair(scope).await, Vec::new());
            let write = async { client.write_all(&sent).await.and(client.shutdown().await) };
            // rustls gives an error, and not the end, if `close_notify` is missing.
            let (written, read) = join(write, server.read_to_end(&mut received)).await;
            written.and(read).unwrap();
            assert!(received == sent);
        })
        .await;
    });
}

#[test]
fn a_tls_write_goes_out_while_a_read_is_parked() {
    on_every_backend(async || {
        in_service(async |scope| {
            let (client, mut server) = tls_pair(scope).await;
            let (mut reader, mut writer) = tokio::io::split(client);
            let exchange = async {
                writer.write_u8(41).await.and(writer.flush().await).unwrap();
                let asked = server.read_u8().await.unwrap();
                server.write_u8(asked + 1).await.and(server.flush().await).unwrap();
            };
            assert_eq!(join(reader.read_u8(), exchange).await.0.unwrap(), 42);
        })
        .await;
    });
}

#[test]
fn a_tls_shutdown_ends_at_its_deadline_if_the_peer_never_reads() {
    on_every_backend(async || {
        in_service(async |scope| {
            let (mut client, _server) = tls_pair(scope).await;
            while timeout(SHORT * 100, client.write_all(&[0; 1 << 16])).await.is_ok() {}
            let error = timeout(SHORT, client.shutdown()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
        })
        .await;
    });
}

#[test]
fn an_unusable_pem_file_is_named() {
    for path in ["/no/such/file.pem", concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")] {
        assert!(tls::server_config(path, path).unwrap_err().to_string().contains(path));
        assert!(tls::client_config(path).unwrap_err().to_string().contains(path));
    }
}

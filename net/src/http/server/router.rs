//! Serving an axum router from an async `main`, with tokio hosted.

use super::HttpServer;
use crate::http::Client;
use crate::{Listener, Server, StopHandle, Stopped};
use axum::Router;
use axum::extract::ConnectInfo;
use hyper::http::Extensions;
use ringfence::{Local, Spawner, blocking, task};
use std::future::{pending, poll_fn};
use std::io;
use std::net::SocketAddr;
use std::pin::pin;

impl HttpServer {
    /// Serves `router` on every core of `server`, as [`serve`](Self::serve) does, and waits for the
    /// stop without blocking the caller's runtime. So a pool that was opened there goes on working.
    ///
    /// Each core [hosts tokio](ringfence::Builder::tokio) and has a [`Client::current`]. Requests over
    /// TCP have a `ConnectInfo<SocketAddr>`.
    ///
    /// The future is `Send`, so a core that hosts tokio can pass it to `tokio::spawn`.
    ///
    /// # Errors
    /// As for [`Server::serve_with`].
    ///
    /// # Cancellation
    /// The server stops with no grace period, and is joined. If this is dropped, the enclosing scope
    /// joins it. For a graceful stop, use [`Server::stop_handle`] or [`Server::stop_on_signals`].
    pub async fn serve_router(
        &self,
        server: Server<impl Listener>,
        router: Router,
    ) -> io::Result<Stopped> {
        self.serve_router_with(server, async move |_| Ok(router.clone())).await
    }

    /// Like [`serve_router`](Self::serve_router), with set-up on each core. `each_core` gets that core's
    /// service scope, and the core serves once it has returned.
    ///
    /// # Errors
    /// Also if `each_core` fails on any core.
    ///
    /// # Cancellation
    /// As for `serve_router`.
    pub async fn serve_router_with(
        &self,
        server: Server<impl Listener>,
        each_core: impl AsyncFn(&Spawner) -> io::Result<Router> + Send + Sync + 'static,
    ) -> io::Result<Stopped> {
        Local::new(self.serve_in_job(server, each_core)).await
    }

    async fn serve_in_job(
        &self,
        server: Server<impl Listener>,
        each_core: impl AsyncFn(&Spawner) -> io::Result<Router> + Send + Sync + 'static,
    ) -> io::Result<Stopped> {
        let add_peer = if self.add_peer.is_some() { add_both } else { add_connect_info };
        let http = HttpServer { add_peer: Some(add_peer), ..self.clone() };
        let stop = StopOnDrop(server.stop_handle());
        let mut serving = pin!(blocking("server", move |_| {
            server.tokio(true).serve_with(async |acceptor, _| {
                let set_up = async |service: &Spawner| {
                    Client::builder().build(service).make_current();
                    // Or axum would build each route again for every request.
                    Ok(each_core(service).await?.with_state::<()>(()))
                };
                http.serve_core(acceptor, set_up).await
            })
        }));
        // The job cannot watch its flag, so this passes a cancellation on.
        let mut passing_on = pin!(async {
            let _ = task::cancellable("server", pending::<()>()).await;
            stop.0.stop_now();
            pending::<()>().await
        });
        let stopped = poll_fn(|cx| {
            let _ = passing_on.as_mut().poll(cx);
            serving.as_mut().poll(cx)
        });
        let stopped = stopped.await??;
        task::check_cancelled()?;
        Ok(stopped)
    }
}

struct StopOnDrop(StopHandle);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop_now();
    }
}

fn add_connect_info(extensions: &mut Extensions, peer: SocketAddr) {
    extensions.insert(ConnectInfo(peer));
}

fn add_both(extensions: &mut Extensions, peer: SocketAddr) {
    add_connect_info(extensions, peer);
    extensions.insert(peer);
}

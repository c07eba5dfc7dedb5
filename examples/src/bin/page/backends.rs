//! The made-up services behind the page, and the ways in which they go wrong.

use crate::wire::{receive, send};
use ringfence::buf::Pool;
use ringfence::time::sleep;
use ringfence::{CancelHandle, scope};
use ringfence_net::{TcpListener, TcpStream};
use std::convert::Infallible;
use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

const LATENCY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum Fault {
    /// Every backend answers
    #[default]
    None,
    /// `orders` fails at once
    Fail,
    /// `orders` never answers
    Hang,
    /// The caller cancels while `orders` is under way
    Cancel,
}

#[derive(Default)]
pub(crate) struct Backends {
    pub(crate) fault: Fault,
    pub(crate) degrade: bool,
    /// The handle of whoever asked for the page.
    pub(crate) caller: CancelHandle,
}

impl Backends {
    /// Answers on each listener until it is cancelled.
    pub(crate) async fn serve(&self, listeners: &[TcpListener]) -> io::Result<()> {
        let each = scope("backends").fail_fast(async |s| {
            for listener in listeners {
                s.spawn("backend", self.accept(listener));
            }
            Ok(())
        });
        Ok(each.await?)
    }

    async fn accept(&self, listener: &TcpListener) -> io::Result<Infallible> {
        // A client that hangs up is no failure of the backend.
        let go_on = |_| ControlFlow::Continue(());
        let requests = scope("requests").limit(16).supervise(go_on, async |s| {
            loop {
                s.ready().await?;
                let (stream, _) = listener.accept().await?;
                s.spawn("request", self.answer(stream, s.pool()));
            }
        });
        Ok(requests.await?)
    }

    async fn answer(&self, stream: TcpStream, pool: Pool<'_>) -> io::Result<()> {
        let reply = match (&*receive(&stream, pool).await?, self.fault) {
            ("profile", _) => Some("user 42"),
            ("recommendations", _) => (!self.degrade).then_some("a longer fence"),
            ("orders", Fault::None) => Some("2 posts, 1 gate"),
            ("orders", Fault::Fail) => return send(&stream, "!the database is down").await,
            ("orders", Fault::Hang) => None,
            ("orders", Fault::Cancel) => {
                self.caller.cancel();
                None
            }
            _ => Some("!no such service"),
        };
        let Some(reply) = reply else {
            // Silent until the client calls it off.
            return receive(&stream, pool).await.map(drop);
        };
        sleep(LATENCY).await?;
        send(&stream, reply).await
    }
}

//! A request's body that is made as it is sent. It may hold scopes of its own, so it runs in a task,
//! and a call that ends early cancels and joins it instead of dropping it in the middle of its cleanup.

use super::source::Source;
use crate::http::BoxError;
use bytes::Bytes;
use hyper::body::{Body, Frame};
use ringfence::task::cancellable;
use ringfence::{CancelHandle, Cancelled, Spawner, scope};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio::sync::mpsc;

/// A frame, the body's end or its failure.
type Step = Result<Option<Frame<Bytes>>, BoxError>;

/// Dropping it cancels the body.
pub(super) struct Feed {
    steps: mpsc::Receiver<Step>,
    cancel: CancelHandle,
}

impl Feed {
    pub(super) fn start(mut source: Source, service: &Spawner) -> Result<Feed, Cancelled> {
        // Whoever reads the feed keeps what a replay needs.
        source.forget();
        let ((sender, steps), cancel) = (mpsc::channel(1), CancelHandle::new());
        let settings = scope("upload").cancel_on(&cancel);
        service.spawn_background("upload", async move {
            if let Err(error) = settings.fail_fast(async |_| fill(source, &sender).await).await {
                // Whoever gave the call up has had its outcome.
                error.report();
            }
        })?;
        Ok(Feed { steps, cancel })
    }
}

/// Once cancelled, the body is polled up to its next frame, which lets it see that and clean up.
async fn fill(mut source: Source, sender: &mpsc::Sender<Step>) -> Result<(), BoxError> {
    loop {
        let room = cancellable("room", sender.reserve()).await;
        let step = poll_fn(|cx| source.poll_frame(cx)).await;
        let is_last = !matches!(step, Ok(Some(_)));
        let Ok(Ok(room)) = room else { return step.map(drop) };
        room.send(step);
        if is_last {
            return Ok(());
        }
    }
}

impl Body for Feed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let cancelled = || Err("the request's body was cancelled".into());
        self.steps.poll_recv(cx).map(|step| step.unwrap_or_else(cancelled).transpose())
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}

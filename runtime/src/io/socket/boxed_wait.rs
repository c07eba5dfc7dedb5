//! A rare wait that stands before the usual path, and so is boxed.

use crate::error::Cancelled;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

#[derive(Default)]
pub(super) struct BoxedWait(Option<Pin<Box<Wait>>>);

type Wait = dyn Future<Output = Result<(), Cancelled>>;

impl BoxedWait {
    pub(super) fn take(&mut self, wait: impl Future<Output = Result<(), Cancelled>> + 'static) {
        self.0 = Some(Box::pin(wait));
    }

    #[inline]
    pub(super) fn is_taken(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Cancelled>> {
        let Some(wait) = &mut self.0 else { return Poll::Ready(Ok(())) };
        let ended = ready!(wait.as_mut().poll(cx));
        self.0 = None;
        Poll::Ready(ended)
    }
}

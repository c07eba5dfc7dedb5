//! HTTP/1.1 and HTTP/2 through hyper, with deadlines that cross services.
//!
//! [`HttpServer`] serves a tower service, such as an axum router, and [`Client`] calls others.

mod deadline;
mod file;
mod trace;

mod poll_on_wake;
mod rt;

mod client;
mod server;

pub use client::{Client, ClientBuilder, ClientError, ReplyBody};
pub use file::{FileBody, FileReply};
/// The version of hyper whose types this module takes and gives, such as `Uri` and `Request`.
#[doc(no_inline)]
pub use hyper;
pub use rt::Executor;
#[cfg(feature = "axum")]
pub use server::{DeadlineLayer, DeadlineService};
pub use server::{HttpServer, HttpService};

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The output of `work`, or `None` if `other` ends first.
async fn unless<F: Future>(mut work: Pin<&mut F>, other: impl Future) -> Option<F::Output> {
    let mut other = pin!(other);
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => other.as_mut().poll(cx).map(|_| None),
    })
    .await
}

#[cfg(feature = "tls")]
fn offer_protocols(alpn: &mut Vec<Vec<u8>>) {
    if alpn.is_empty() {
        *alpn = vec![b"h2".into(), b"http/1.1".into()];
    }
}

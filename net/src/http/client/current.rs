//! A core's own client, for code that cannot be handed one.

use super::Client;
use std::cell::RefCell;

thread_local!(static CURRENT: RefCell<Option<Client>> = const { RefCell::new(None) });

impl Client {
    /// The calling core's client. An axum handler gets its client this way, since its state must be
    /// `Send`. `HttpServer::serve_router` gives each core one with the default settings.
    ///
    /// # Panics
    /// If no client has been [made current](Self::make_current) on this thread.
    #[must_use]
    #[track_caller]
    pub fn current() -> Client {
        CURRENT.with_borrow(Clone::clone).expect(
            "this core has no HTTP client: serve with `serve_router`, or call `Client::make_current`",
        )
    }

    /// Makes this the calling core's [`current`](Self::current) client, in place of any other.
    pub fn make_current(self) {
        CURRENT.replace(Some(self));
    }
}

//! Asking which driver runs, and making it the same on all cores.

use super::{Builder, Runtime};
use crate::context::Core;
use crate::driver::choice::{Driver, DriverChoice};
use std::io;
use std::sync::{OnceLock, mpsc};

impl DriverChoice {
    /// That of the runtime which is running on this thread.
    ///
    /// # Panics
    /// Outside a runtime.
    #[must_use]
    pub fn current() -> DriverChoice {
        Core::current().driver().choice().clone()
    }
}

/// Runtimes that start together: if one of them has to fall back to epoll, all do.
#[derive(Default)]
pub(crate) struct Agreement {
    fallback: OnceLock<Option<DriverChoice>>,
}

impl Agreement {
    /// Builds one of the runtimes. It waits for [`settle`](Self::settle).
    pub(crate) fn build(
        &self,
        builder: &Builder,
        vote: mpsc::Sender<DriverChoice>,
    ) -> io::Result<Runtime> {
        let runtime = builder.build()?;
        vote.send(runtime.driver()).expect("votes are taken until the last");
        drop(vote);
        match self.fallback.wait() {
            Some(fallback) if *fallback != runtime.driver() => {
                drop(runtime);
                builder.clone().choice(fallback.clone()).build()
            }
            _ => Ok(runtime),
        }
    }

    /// Decides, once every sender of votes is gone.
    pub(crate) fn settle(&self, votes: mpsc::Receiver<DriverChoice>) {
        let on_epoll = votes.iter().filter(|vote| vote.driver() == Some(Driver::Epoll));
        self.fallback.get_or_init(|| on_epoll.last());
    }
}

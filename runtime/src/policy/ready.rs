//! A child that says when it is ready.

use crate::error::{Cancelled, Reason};
use crate::scope::{Scope, Task};
use crate::sync::{OneshotSender, oneshot};

impl<'s, E> Scope<'s, '_, E> {
    /// [Spawns](Self::spawn) a child, and waits until it reports that it is ready, by sending a
    /// value such as the address that it has bound. The child runs on.
    ///
    /// ```
    /// use ringfence::scope;
    /// use ringfence_net::{TcpListener, TcpStream};
    /// use std::io;
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let app = scope("app").fail_fast(async |s| -> io::Result<_> {
    ///     let server = s.spawn_ready("server", async |ready| {
    ///         let listener = TcpListener::bind(([127, 0, 0, 1], 0).into())?;
    ///         ready.send(listener.local_addr()?)?;
    ///         listener.accept().await
    ///     });
    ///     let (address, _task) = server.await?; // it listens by now
    ///     TcpStream::connect(address).await
    /// });
    /// app.await?;
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If the child ends without reporting, with [`Reason::Failure`]. Its own error goes to the
    /// scope's policy, like any child's.
    ///
    /// # Cancellation
    /// The child is still the scope's. If only this wait was cancelled, the child's `send` fails.
    pub async fn spawn_ready<R: 's, T: 's>(
        &'s self,
        name: &'static str,
        child: impl AsyncFnOnce(OneshotSender<R>) -> Result<T, E> + 's,
    ) -> Result<(R, Task<'s, T>), Cancelled> {
        let (ready, report) = oneshot();
        let task = self.spawn(name, async move { child(ready).await });
        match report.recv().await? {
            Some(value) => Ok((value, task)),
            // Only once it has ended, so that its own error comes first.
            None => Err(task.await.err().unwrap_or(Cancelled::new(Reason::Failure, name))),
        }
    }
}

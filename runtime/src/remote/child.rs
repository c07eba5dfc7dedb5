//! A child on another core: a job on its parent's core, and a scope on its host.

use super::group::{RemoteChild, queues};
use crate::context::Core;
use crate::context::job::{self, Job, Promise};
use crate::error::{Cancelled, Fault, Panic, Reason, ScopeError, Unclaimed};
use crate::scope::{CancelHandle, Scope, ScopeBuilder, scope};
use crate::time;
use crate::tree::Stop;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

/// Runs `body` in a fail-fast scope called `name` on the core with this
/// [index](crate::core_index), as a child of the caller's scope.
///
/// The scope there is cancelled with the caller. It has the deadline that the caller had at the first
/// poll, and keeps it even if this future outlives the scope that set it. To go on meanwhile,
/// [`spawn`](Scope::spawn) this future.
///
/// ```
/// use ringfence::{Cores, core_index, remote::run_on};
///
/// let hosts = Cores::new().count(2).pin(false).run(async |_| {
///     let child = run_on(1, "where", async |_| std::io::Result::Ok(core_index()));
///     child.await.map_err(|error| error.into_cause())
/// })?;
/// assert_eq!(hosts, [Some(1), Some(1)]);
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
/// Those of the scope. It also fails if there is no such core, and outside [`Cores`](crate::Cores).
///
/// # Cancellation
/// The child is cancelled for the same reason, and this returns once it has been joined. If this
/// future is dropped, the child is cancelled and the caller's scope waits for it.
///
/// # Panics
/// The child's panic resumes here.
pub async fn run_on<T: Send + 'static, E: From<io::Error> + Send + 'static>(
    core: usize,
    name: &'static str,
    body: impl for<'s> AsyncFnOnce(&'s Scope<'s, 'static, E>) -> Result<T, E> + Send + 'static,
) -> Result<T, ScopeError<E>> {
    let home = job::admit().await?;
    let refused =
        |error: io::Error| home.failure(home.node(), Some(name), Fault::Error(error.into()));
    let child = start(&home, core, name, body).map_err(refused).map_err(ScopeError::single)?;
    let left = || Err(Cancelled::new(Reason::Shutdown, name).into());
    child.end().await.and_then(|mut ended| ended.0.take()).unwrap_or_else(left).map_err(
        |mut error| {
            // The child can see an inherited deadline pass before this core does, so look at both.
            if let Some(cancelled) = &mut error.0.cancelled {
                *cancelled = child.check().and(home.check()).err().unwrap_or(*cancelled);
            }
            error.mark_inner_failure(home.node());
            error
        },
    )
}

type Ended<T, E> = Unclaimed<Result<T, ScopeError<E>>>;

/// Where every remote child starts. All that it inherits from its parent is read here.
fn start<T: Send + 'static, E: Send + 'static>(
    home: &Rc<Core>,
    core: usize,
    name: &'static str,
    body: impl for<'s> AsyncFnOnce(&'s Scope<'s, 'static, E>) -> Result<T, E> + Send + 'static,
) -> io::Result<Job<Ended<T, E>>> {
    let queues = queues().unwrap_or_default();
    let queue = queues.get(core).ok_or_else(|| {
        let message = match queues.len() {
            0 => "there are no other cores: run this under `Cores`".to_owned(),
            count => format!("there is no core {core}: choose from 0 to {}", count - 1),
        };
        io::Error::new(io::ErrorKind::InvalidInput, message)
    })?;

    let (parent, handle) = (home.node(), CancelHandle::new());
    let scope = time::deadline()
        .into_iter()
        .fold(scope(name).cancel_on(&handle).continuing(home), |s, at| s.deadline(at));

    let (job, promise) = Job::start(home.clone(), parent, name, Duration::MAX, Arc::new(handle));
    // If the host has left, the child is dropped, and that ends the job.
    let _ = queue.try_send(Box::new(Child { scope, body, promise }));
    Ok(job)
}

impl Stop for CancelHandle {
    fn stop(&self, why: Cancelled) {
        self.post(why.reason());
    }
}

struct Child<B, T, E> {
    scope: ScopeBuilder,
    body: B,
    promise: Promise<Ended<T, E>>,
}

impl<B, T: Send + 'static, E: Send + 'static> RemoteChild for Child<B, T, E>
where
    B: for<'s> AsyncFnOnce(&'s Scope<'s, 'static, E>) -> Result<T, E> + Send + 'static,
{
    fn run(self: Box<Self>) -> Pin<Box<dyn Future<Output = Result<(), Cancelled>>>> {
        Box::pin(async move {
            let Child { promise, scope, body } = *{ self };
            let ended = Panic::catch_future(scope.fail_fast(body)).await;
            promise.fulfil(ended.map(|ended| Unclaimed(Some(ended))));
            Ok(())
        })
    }
}

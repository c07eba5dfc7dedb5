//! Back-pressure and signalling between the tasks of one core.
//!
//! Every wait here fails with [`Cancelled`](crate::Cancelled) in a cancelled scope, and is served
//! first come, first served, except by an overloaded [`Semaphore`] or [`AdaptiveLimit`]. What was granted to a waiter that is then cancelled is still
//! delivered, and what was granted to one that is dropped goes to the next in line.
//!
//! Nothing here is `Send` or `Sync`, so nothing costs an atomic operation. The children of a scope
//! can borrow these, and need no `Rc`. [`remote`](crate::remote) has what can cross threads, and
//! with that [`watch`](crate::remote::watch), [`broadcast`](crate::remote::broadcast) and
//! [`Notify`](crate::remote::Notify).

mod adaptive_limit;
mod channel;
mod congestion;
mod ends;
mod event;
mod fair_permits;
mod give_ups;
mod lock;
mod mutex;
mod oneshot;
mod permits;
mod queue;
mod rw_lock;
mod semaphore;
mod send_error;

pub use adaptive_limit::{AdaptiveLimit, Admission, LimitError};
pub use channel::{Receiver, Reservation, Sender, UnboundedSender, channel, unbounded_channel};
pub(crate) use ends::channel_ends;
pub use event::Event;
pub(crate) use fair_permits::{FairPermits, with_permit};
pub(crate) use lock::{Lock, ToWake};
pub use mutex::{Mutex, MutexGuard};
pub use oneshot::{OneshotReceiver, OneshotSender, oneshot};
pub(crate) use permits::Permits;
use permits::Turn;
pub(crate) use queue::Queue;
pub use rw_lock::{RwLock, RwLockReadGuard, RwLockWriteGuard};
pub use semaphore::{Permit, Semaphore};
pub use send_error::SendError;

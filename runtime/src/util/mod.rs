//! Small tools that know nothing of the runtime.

pub(crate) mod affinity;
mod fork;
pub(crate) mod futex;
mod line;
mod local;
mod lock;
mod on_drop;
mod waitlist;

pub(crate) use fork::Process;
pub(crate) use line::{Line, Ticket};
pub use local::Local;
pub(crate) use lock::lock;
pub(crate) use on_drop::OnDrop;
pub(crate) use waitlist::WaitList;

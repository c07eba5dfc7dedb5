//! Reaching other cores: children that run there, and channels whose ends are `Send`.
//!
//! The channels work as those of [`sync`](crate::sync) do, between any threads. They cost a short
//! lock for each call, and a system call only to wake a core that sleeps.

pub mod broadcast;
mod channel;
mod child;
mod feed;
pub(crate) mod group;
mod notify;
mod oneshot;
pub mod watch;

pub use channel::{Receiver, Reservation, Sender, UnboundedSender, channel, unbounded_channel};
pub use child::run_on;
pub use notify::Notify;
pub use oneshot::{OneshotReceiver, OneshotSender, oneshot};

//! Reaching other cores: children that run there, and channels whose ends are `Send`.
//!
//! The channels work as those of [`sync`](crate::sync) do, between any threads. They cost a short
//! lock for each call, and a system call only to wake a core that sleeps.

mod channel;
mod child;
pub(crate) mod group;
mod oneshot;

pub use channel::{Receiver, Reservation, Sender, channel};
pub use child::run_on;
pub use oneshot::{OneshotReceiver, OneshotSender, oneshot};

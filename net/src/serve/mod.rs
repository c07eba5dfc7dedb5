//! Serving: accepting connections, each into a task of its own, and stopping gracefully.

mod acceptor;
mod balance;
mod connections;
mod limit;
mod listener;
mod load;
mod server;
mod stop;

pub use acceptor::{Acceptor, Connection, accept_loop};
pub use listener::Listener;
pub use server::Server;
pub use stop::{StopHandle, Stopped};

#[cfg(feature = "hyper")]
pub(crate) use {
    balance::{Balancer, Place, Route, Session},
    connections::Handler,
    listener::NO_ADDR,
};

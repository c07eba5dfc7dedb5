//! The built servers, driven from outside over loopback.

mod admin;
mod cache;
mod echo;
mod flags;
mod gateway;
#[cfg(feature = "orders")]
mod orders;
mod process;
mod proxy;
mod shutdown;

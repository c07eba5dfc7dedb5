//! The built servers, driven from outside over loopback.

mod admin;
mod cache;
mod echo;
mod flags;
mod gateway;
mod process;
mod proxy;
mod shutdown;

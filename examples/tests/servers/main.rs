//! The built `echo`, `proxy` and `gateway` binaries, driven from outside over loopback.

mod admin;
mod echo;
mod flags;
mod gateway;
mod process;
mod proxy;
mod shutdown;

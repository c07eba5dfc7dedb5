//! The built `echo` and `proxy` binaries, driven from outside over loopback.

mod echo;
mod flags;
mod process;
mod proxy;
mod shutdown;

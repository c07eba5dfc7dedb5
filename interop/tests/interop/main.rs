//! ringfence with the crates and programs of others.

mod adapters;
mod client;
mod fixtures;
mod protocols;
mod server;

//! Service scopes, and what libraries from elsewhere need.

mod bulk_reads;
mod local;
mod poll_stream;
mod progress;
mod spawner;

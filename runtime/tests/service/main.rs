//! Service scopes, and what libraries from elsewhere need.

mod local;
mod poll_stream;
mod progress;
mod spawner;

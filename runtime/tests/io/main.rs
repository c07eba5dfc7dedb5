//! Files, pipes and readiness waits.

mod address;
mod closing;
mod descriptor;
mod direct;
mod directories;
mod fs;
mod locks;
mod pipe;
mod relay;
mod send_file;

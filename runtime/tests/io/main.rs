//! Files, pipes and readiness waits.

mod address;
mod closing;
mod descriptor;
mod fs;
mod pipe;
mod relay;

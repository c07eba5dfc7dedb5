//! Files, pipes and readiness waits.

mod address;
mod descriptor;
mod fs;
mod pipe;
mod relay;

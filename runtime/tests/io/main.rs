//! Files, pipes and readiness waits.

mod descriptor;
mod fs;
mod pipe;

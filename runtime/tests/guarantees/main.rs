//! The twelve guarantees, a module each, and the parts of the runtime that they rest on.

// A short body reads best as `Ok(cancel())`.
#![allow(clippy::unit_arg)]

mod support;

mod g01_join;
mod g02_real_cancellation;
mod g03_stays_on;
mod g04_one_result;
mod g05_nothing_lost;
mod g06_no_false_success;
mod g07_causes;
mod g07_every_failure_surfaces;
mod g08_cannot_be_ignored;
mod g09_deadlines;
mod g10_resources;
mod g11_spawn_while_open;
mod g12_dropped_cleanup;
mod g12_sound;

mod allocations;
mod buffers;
mod children;
mod foreign;
mod nesting;
mod reentry;
mod surface;

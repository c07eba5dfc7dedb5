//! The contract of `ringfence-net`.

mod tcp;

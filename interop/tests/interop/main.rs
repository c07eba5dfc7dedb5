//! ringfence with the crates and programs of others.

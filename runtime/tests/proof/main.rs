//! Evidence for the guarantees that does not depend on somebody thinking of the case.

mod combinators;
mod matrix;
mod simulator;
mod trees;

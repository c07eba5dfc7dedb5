//! What is particular to the real backends, and the choice between them.

mod epoll;
mod kernel;
mod selection;
mod waiting;

//! HTTP/1.1 and HTTP/2 through hyper, with deadlines that cross services.

mod rt;

pub use rt::Executor;

//! Files as the bodies of replies.

mod body;
mod conditions;
mod direct;
mod reply;

pub use body::FileBody;
pub use reply::FileReply;

pub(super) use {body::Extent, direct::extent_of};

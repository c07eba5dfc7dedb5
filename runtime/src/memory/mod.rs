//! A core's memory. For buffers there is its [`Arena`], the [`Chunk`]s cut from that, and the
//! [`Share`] of it that each pool may hold. For tasks there is its [`Recycler`].

mod chunk;
mod prefetch;
mod recycler;
mod share;

pub(crate) use chunk::{Arena, Chunk};
pub(crate) use prefetch::prefetch;
pub(crate) use recycler::Recycler;
pub(crate) use share::Share;

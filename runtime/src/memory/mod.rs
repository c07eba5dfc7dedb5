//! A core's memory. For buffers there is its [`Arena`], the [`Chunk`]s cut from that, and the
//! [`PoolAccount`] of it that each pool may hold. For tasks there is its [`Recycler`].

mod account;
mod chunk;
mod prefetch;
mod recycler;

pub(crate) use account::PoolAccount;
pub(crate) use chunk::{Arena, Chunk};
pub(crate) use prefetch::prefetch;
pub(crate) use recycler::Recycler;

//! The memory behind buffers: a core's [`Arena`], the [`Chunk`]s cut from it, and the [`Share`] of
//! it that each pool may hold.

mod chunk;
mod share;

pub(crate) use chunk::{Arena, Chunk};
pub(crate) use share::Share;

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

/// Has the allocator give its free pages to the system. glibc's keeps all that lie beneath one in use.
#[cold]
pub(crate) fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes an integer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

//! Things for a test to use up: names for files and Unix sockets, and bytes.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::SystemTime;
use tempfile::TempDir;

/// An abstract name that is free.
pub fn abstract_name() -> SocketAddr {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap().subsec_nanos();
    let name =
        format!("ringfence-{}-{}-{nanos}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
    SocketAddr::from_abstract_name(name).unwrap()
}

/// An empty directory, which is removed with its contents when this is dropped.
#[derive(Debug)]
pub struct Scratch(TempDir);

/// Makes a [`Scratch`] directory.
pub fn scratch() -> Scratch {
    Scratch(TempDir::with_prefix("ringfence-").unwrap())
}

impl Scratch {
    /// The path of `name` in it.
    pub fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

/// `len` bytes in which a loss, a repeat or a swap shows.
pub fn patterned(len: usize) -> Vec<u8> {
    let period = Vec::from_iter(0..251);
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

/// Takes a file out of the page cache, from `offset` on, where its file system has a disk.
pub fn evict(path: &Path, offset: i64) {
    let file = File::open(path).unwrap();
    file.sync_data().unwrap();
    // SAFETY: it takes only integers.
    let result =
        unsafe { libc::posix_fadvise(file.as_raw_fd(), offset, 0, libc::POSIX_FADV_DONTNEED) };
    assert_eq!(result, 0);
}

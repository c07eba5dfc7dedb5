//! Things for a test to use up: names for files and Unix sockets, and bytes.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::SystemTime;
use std::{env, fs, process};

fn unique() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap().subsec_nanos();
    format!("ringfence-{}-{}-{nanos}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// An abstract name that is free.
pub fn abstract_name() -> SocketAddr {
    SocketAddr::from_abstract_name(unique()).unwrap()
}

/// An empty directory, which is removed with its contents when this is dropped.
#[derive(Debug)]
pub struct Scratch(PathBuf);

/// Makes a [`Scratch`] directory.
pub fn scratch() -> Scratch {
    let path = env::temp_dir().join(unique());
    fs::create_dir(&path).unwrap();
    Scratch(path)
}

impl Scratch {
    /// The path of `name` in it.
    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// `len` bytes in which a loss, a repeat or a swap shows.
pub fn patterned(len: usize) -> Vec<u8> {
    let period = Vec::from_iter(0..251);
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

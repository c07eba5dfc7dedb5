//! The locks on the positions of files. Duplicates of a descriptor share one position, and nothing
//! tells them from separate opens, so all of a file's descriptors share one lock.

use super::Status;
use crate::util::lock;
use std::sync::{Arc, Mutex, Weak};

/// A device and an inode.
type Identity = ([u32; 2], u64);

/// One for each open file that has been appended to.
static LOCKS: Mutex<Vec<(Identity, Weak<Mutex<()>>)>> = Mutex::new(Vec::new());

pub(super) fn lock_of(file: &Status) -> Arc<Mutex<()>> {
    let (identity, mut locks) = ((file.device, file.inode), lock(&LOCKS));
    locks.retain(|(_, lock)| lock.strong_count() > 0);
    let known = locks.iter().find(|(of, _)| *of == identity).and_then(|(_, lock)| lock.upgrade());
    known.unwrap_or_else(|| {
        let new = Arc::default();
        locks.push((identity, Arc::downgrade(&new)));
        new
    })
}

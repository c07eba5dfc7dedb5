//! A host's disk, with one file system on it.

mod calls;
mod data;
mod names;
mod paths;

use super::Errno;
use crate::driver::file::{Lock, Status, Timestamp};
use crate::util::lock;
use data::{Data, SECTOR};
use names::NameChange;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How a disk behaves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DiskConditions {
    /// In bytes.
    pub(crate) capacity: u64,
    /// The least and the most time that any call takes, and what a sync takes on top of that.
    pub(crate) latency: (Duration, Duration),
    pub(crate) sync_latency: (Duration, Duration),
    /// The chances that a write and a sync fail.
    pub(crate) write_errors: f64,
    pub(crate) sync_errors: f64,
}

impl Default for DiskConditions {
    fn default() -> DiskConditions {
        DiskConditions {
            capacity: 1 << 30,
            latency: (Duration::ZERO, Duration::from_micros(100)),
            sync_latency: (Duration::from_micros(100), Duration::from_millis(4)),
            write_errors: 0.0,
            sync_errors: 0.0,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct InodeId(u64);

const ROOT: InodeId = InodeId(1);

type Entries = BTreeMap<OsString, InodeId>;

enum Body {
    File(Data),
    Directory { cached: Entries, durable: Entries },
    Symlink(PathBuf),
}

impl Body {
    fn directory() -> Body {
        Body::Directory { cached: Entries::new(), durable: Entries::new() }
    }

    fn kind(&self) -> u32 {
        match self {
            Body::File(_) => libc::S_IFREG,
            Body::Directory { .. } => libc::S_IFDIR,
            Body::Symlink(_) => libc::S_IFLNK,
        }
    }

    /// In sectors.
    fn size(&self) -> u64 {
        if let Body::File(data) = self { data.size() } else { 0 }
    }
}

struct Inode {
    body: Body,
    /// The last name that it was given, for the timeline.
    path: Arc<Path>,
    permissions: u32,
    links: u32,
    opens: u32,
    created: Timestamp,
    modified: Timestamp,
}

/// What `open` has made.
struct Opened {
    inode: InodeId,
    flags: libc::c_int,
    lock: Lock,
}

pub(super) struct Disk {
    pub(super) conditions: DiskConditions,
    inodes: BTreeMap<InodeId, Inode>,
    opened: BTreeMap<u64, Opened>,
    unsynced_names: VecDeque<NameChange>,
    /// The sectors of all files that have a name or are open.
    used: u64,
    /// Numbers the calls, the inodes and what is opened.
    count: u64,
    /// The date of the call in progress.
    now: Timestamp,
    /// With this many inodes, it looks for those that nothing leads to.
    sweep_at: usize,
}

/// Any thread may drop a file, and so reach its disk.
pub(super) type SharedDisk = Arc<Mutex<Disk>>;

impl Disk {
    /// One with only `/tmp` on it.
    pub(super) fn new() -> SharedDisk {
        let (conditions, inodes, opened, unsynced_names, now) = Default::default();
        let mut disk = Disk {
            conditions,
            inodes,
            opened,
            unsynced_names,
            used: 0,
            count: 0,
            now,
            sweep_at: 64,
        };
        disk.add(Body::directory(), "/".into(), 0o755);
        disk.inode(ROOT).links = 1;
        disk.create_dir(Path::new("/tmp"), u64::MAX).expect("the disk is empty");
        disk.sync_names(ROOT, u64::MAX);
        Arc::new(Mutex::new(disk))
    }

    fn next_number(&mut self) -> u64 {
        self.count += 1;
        self.count
    }

    /// The number of the last change so far.
    pub(super) fn last_change(&self) -> u64 {
        self.count
    }

    fn add(&mut self, body: Body, path: PathBuf, permissions: u32) -> InodeId {
        let (id, path, now) = (InodeId(self.next_number()), path.into(), self.now);
        let inode =
            Inode { body, path, permissions, links: 0, opens: 0, created: now, modified: now };
        self.inodes.insert(id, inode);
        id
    }

    fn inode(&mut self, id: InodeId) -> &mut Inode {
        self.inodes.get_mut(&id).expect("an inode stays while anything leads to it")
    }

    fn is_directory(&self, id: InodeId) -> bool {
        self.entries(id).is_ok()
    }

    fn entries(&self, id: InodeId) -> Result<&Entries, Errno> {
        match &self.inodes[&id].body {
            Body::Directory { cached, .. } => Ok(cached),
            _ => Err(libc::ENOTDIR),
        }
    }

    /// Gives back the room of a file that has no name and is not open.
    fn free_if_unused(&mut self, id: InodeId) {
        if let Inode { links: 0, opens: 0, body: Body::File(data), .. } = self.inode(id) {
            let size = data.size();
            data.evict();
            self.used -= size;
        }
    }

    fn close(&mut self, number: u64) {
        if let Some(Opened { inode, .. }) = self.opened.remove(&number) {
            self.inode(inode).opens -= 1;
            self.free_if_unused(inode);
        }
    }

    /// What the kernel does when the host's program dies.
    pub(super) fn close_all(&mut self) {
        Vec::from_iter(self.opened.keys().copied()).into_iter().for_each(|it| self.close(it));
    }

    /// Forgets the inodes that nothing leads to, and that no power cut can bring back.
    fn sweep(&mut self) {
        let mut next = vec![ROOT];
        next.extend(self.opened.values().map(|opened| opened.inode));
        next.extend(self.unsynced_names.iter().flat_map(NameChange::inodes));
        let mut reached = BTreeSet::new();
        while let Some(id) = next.pop() {
            if let (true, Body::Directory { cached, durable }) =
                (reached.insert(id), &self.inodes[&id].body)
            {
                next.extend(cached.values().chain(durable.values()));
            }
        }
        self.inodes.retain(|id, _| reached.contains(id));
        self.sweep_at = 2 * self.inodes.len() + 64;
    }

    /// Keeps what was synced, and some of the rest. Returns a line for each loss.
    pub(super) fn cut_power(&mut self, random: &mut fastrand::Rng) -> Vec<String> {
        self.close_all();
        let mut losses = self.lose_names(random);
        for inode in self.inodes.values_mut() {
            inode.links = 0;
            if let Body::Directory { cached, durable } = &mut inode.body {
                cached.clone_from(durable);
            }
        }
        self.sweep();
        let mut named = vec![ROOT];
        for Inode { body, path, .. } in self.inodes.values_mut() {
            match body {
                Body::Directory { cached, .. } => named.extend(cached.values()),
                Body::File(data) => {
                    let (lost, path) = (data.cut_power(random), path.display());
                    if lost.of_unsynced_writes {
                        losses.push(format!("loses unsynced writes to {path}"));
                    }
                    if let Some(at) = lost.first_missed {
                        let place = format!("{path}, from the sector at byte {at}");
                        losses.push(format!("loses what a failed sync missed in {place}"));
                    }
                }
                Body::Symlink(_) => {}
            }
        }
        named.into_iter().for_each(|id| self.inode(id).links += 1);
        self.used = self.inodes.values().map(|inode| inode.body.size()).sum();
        losses
    }

    fn status(&self, id: InodeId) -> Status {
        let Inode { body, permissions, links, created, modified, .. } = &self.inodes[&id];
        let mut status = Status::default();
        (status.mask, status.block_size) = (Status::CREATED, 4096);
        (status.inode, status.links, status.blocks) = (id.0, *links, body.size());
        status.mode = (body.kind() | permissions) as u16;
        status.size = match body {
            Body::File(data) => data.len(),
            Body::Directory { .. } => 4096,
            Body::Symlink(target) => target.as_os_str().len() as u64,
        };
        (status.created, status.accessed) = (*created, *created);
        (status.modified, status.changed) = (*modified, *modified);
        status
    }
}

/// An open file of a simulated disk.
pub(crate) struct File {
    disk: SharedDisk,
    number: u64,
}

impl File {
    /// What direct I/O must be aligned to.
    pub(in crate::driver) const ALIGNMENT: usize = SECTOR as usize;
}

impl Drop for File {
    fn drop(&mut self) {
        lock(&self.disk).close(self.number);
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("File").field("number", &self.number).finish_non_exhaustive()
    }
}

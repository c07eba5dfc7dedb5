//! Each [`FileCall`], with Linux's answers.

use super::data::{Data, SECTOR};
use super::{Body, Disk, DiskConditions, File, InodeId, Opened, SharedDisk};
use crate::driver::Payload;
use crate::driver::file::{Answer, FileCall, Lock, Manage, OpenFile, Timestamp};
use crate::driver::sim::agenda::{Agenda, between};
use crate::driver::sim::network::Network;
use crate::driver::sim::{Errno, Thread};
use crate::util::lock;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// As on ext4.
const LARGEST_FILE: u64 = 1 << 44;

const UMASK: u32 = 0o022;

/// One call in progress.
struct Caller<'a> {
    shared: &'a SharedDisk,
    disk: &'a mut Disk,
    conditions: DiskConditions,
    agenda: &'a mut Agenda,
    /// What it concerns, for the timeline.
    path: Option<Arc<Path>>,
}

impl Thread {
    /// How long a call takes, and the number of the last change that it covers if it is a sync.
    pub(in crate::driver::sim) fn begin_file_call(
        &self,
        call: &FileCall,
        network: &mut Network,
    ) -> (Duration, u64) {
        let disk = lock(&self.process.disk);
        let conditions = network.links.disk_conditions(self.host(), disk.conditions);
        let syncs = match call {
            FileCall::Write { file, .. } | FileCall::Append { file, .. } => {
                let opened = file.as_simulated().and_then(|file| disk.opened.get(&file.number));
                opened.is_some_and(|opened| opened.flags & libc::O_DSYNC != 0)
            }
            call => matches!(call, FileCall::Sync { .. }),
        };
        let random = &mut network.agenda.random;
        let syncing = if syncs { between(random, conditions.sync_latency) } else { Duration::ZERO };
        (between(random, conditions.latency).saturating_add(syncing), disk.last_change())
    }

    /// Returns the count of a read or a write.
    pub(in crate::driver::sim) fn finish_file_call(
        &self,
        call: &mut FileCall,
        last_change: u64,
        network: &mut Network,
    ) -> Result<usize, Errno> {
        let (shared, host) = (&self.process.disk, self.host());
        let disk = &mut *lock(shared);
        let date = self.date().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        disk.now = Timestamp { seconds: date.as_secs() as i64, nanos: date.subsec_nanos() };
        let conditions = network.links.disk_conditions(host, disk.conditions);
        let mut caller =
            Caller { shared, disk, conditions, agenda: &mut network.agenda, path: None };
        let result = caller.run(call, last_change);
        if let Some(path) = caller.path {
            network.timeline.call(host, call.name(), path, result);
        }
        result.map(Option::unwrap_or_default)
    }
}

impl Caller<'_> {
    fn run(&mut self, call: &mut FileCall, last_change: u64) -> Result<Option<usize>, Errno> {
        match call {
            FileCall::Open { path, flags, mode, opened } => {
                *opened = Some(self.open(path, *flags, *mode)?);
            }
            FileCall::Read { file, offset, into, len, .. } => {
                let id = self.inode_unless(file, libc::O_WRONLY, libc::EBADF)?;
                let Body::File(data) = &self.disk.inode(id).body else { return Err(libc::EISDIR) };
                return Ok(Some(data.read(*offset, *len).map(|part| into.append(part)).sum()));
            }
            FileCall::Write { file, offset, bytes } => {
                let mut bytes = joined(bytes);
                if file.direct.is_none() && !bytes.is_empty() && self.agenda.one_in(4) {
                    bytes.truncate(self.agenda.portion(bytes.len()));
                }
                return self.write(file, Some(*offset), &bytes).map(|(_, count)| Some(count));
            }
            FileCall::Append { file, bytes, landed_at } => {
                let bytes = joined(bytes);
                let (offset, count) = self.write(file, None, &bytes)?;
                *landed_at = offset;
                return if count < bytes.len() { Err(libc::ENOSPC) } else { Ok(Some(count)) };
            }
            FileCall::Sync { file, .. } => {
                let id = self.opened(file)?.inode;
                self.sync(id, last_change)?;
            }
            FileCall::Lock { file, lock } => self.lock(file, *lock)?,
            FileCall::Manage { call, answer } => *answer = self.manage(call)?,
        }
        Ok(None)
    }

    /// How many more sectors there is room for.
    fn room(&self) -> u64 {
        (self.conditions.capacity / SECTOR).saturating_sub(self.disk.used)
    }

    fn opened(&mut self, file: &OpenFile) -> Result<&mut Opened, Errno> {
        let file = file.as_simulated().filter(|file| Arc::ptr_eq(&file.disk, self.shared));
        let opened = self.disk.opened.get_mut(&file.ok_or(libc::EOPNOTSUPP)?.number);
        let opened = opened.ok_or(libc::EBADF)?;
        self.path = Some(self.disk.inodes[&opened.inode].path.clone());
        Ok(opened)
    }

    /// Fails with `error` if the file was opened with the mode `access`.
    fn inode_unless(
        &mut self,
        file: &OpenFile,
        access: i32,
        error: Errno,
    ) -> Result<InodeId, Errno> {
        let opened = self.opened(file)?;
        if opened.flags & libc::O_ACCMODE == access { Err(error) } else { Ok(opened.inode) }
    }

    fn open(&mut self, path: &CStr, flags: i32, mode: u32) -> Result<OpenFile, Errno> {
        let path = Path::new(OsStr::from_bytes(path.to_bytes()));
        self.path = Some(path.into());
        let has = |flag| flags & flag == flag;
        let is_exclusive = has(libc::O_CREAT | libc::O_EXCL);
        let place = self.disk.locate(path, !is_exclusive && !has(libc::O_NOFOLLOW))?;
        let inode = match place.found {
            _ if has(libc::O_TMPFILE) => return Err(libc::EOPNOTSUPP),
            _ if has(libc::O_CREAT) && place.wants_directory => return Err(libc::EISDIR),
            Some(_) if is_exclusive => return Err(libc::EEXIST),
            None if has(libc::O_CREAT) => {
                let (body, room) = (Body::File(Data::default()), self.room());
                self.disk.create(&place, body, mode & 0o7777 & !UMASK, room)?
            }
            _ => place.existing()?,
        };
        match &self.disk.inode(inode).body {
            Body::Directory { .. } if flags & libc::O_ACCMODE == libc::O_RDONLY => {}
            Body::Directory { .. } => return Err(libc::EISDIR),
            _ if has(libc::O_DIRECTORY) => return Err(libc::ENOTDIR),
            Body::Symlink(_) => return Err(libc::ELOOP),
            Body::File(_) if has(libc::O_TRUNC) && place.found.is_some() => {
                self.change(inode, |data, number, _| data.set_len(number, 0));
            }
            Body::File(_) => {}
        }
        let number = self.disk.next_number();
        self.disk.inode(inode).opens += 1;
        self.disk.opened.insert(number, Opened { inode, flags, lock: Lock::None });
        Ok(OpenFile::simulated(File { disk: self.shared.clone(), number }, flags))
    }

    /// Changes a regular file. `change` gets the number of the change, and the room in sectors.
    fn change<T>(&mut self, id: InodeId, change: impl FnOnce(&mut Data, u64, u64) -> T) -> T {
        let (number, room, now) = (self.disk.next_number(), self.room(), self.disk.now);
        let inode = self.disk.inode(id);
        let Body::File(data) = &mut inode.body else { unreachable!("nothing else opens to write") };
        let (before, result) = (data.size(), change(data, number, room));
        let after = data.size();
        inode.modified = now;
        self.disk.used = self.disk.used + after - before;
        result
    }

    /// Writes at `offset`, or else at the end. Returns where that was, and how much had room.
    fn write(
        &mut self,
        file: &OpenFile,
        offset: Option<u64>,
        bytes: &[u8],
    ) -> Result<(u64, usize), Errno> {
        let id = self.inode_unless(file, libc::O_RDONLY, libc::EBADF)?;
        let offset = offset.unwrap_or_else(|| self.disk.status(id).size);
        if bytes.is_empty() {
            return Ok((offset, 0));
        }
        if offset + bytes.len() as u64 > LARGEST_FILE {
            return Err(libc::EFBIG);
        }
        let fails = self.agenda.random.f64() < self.conditions.write_errors;
        let len = if fails { self.agenda.random.usize(..bytes.len()) } else { bytes.len() };
        match self.change(id, |data, number, room| data.write(number, offset, &bytes[..len], room))
        {
            _ if fails => Err(libc::EIO),
            0 => Err(libc::ENOSPC),
            count if self.opened(file)?.flags & libc::O_DSYNC == 0 => Ok((offset, count)),
            count => self.sync(id, u64::MAX).map(|()| (offset, count)),
        }
    }

    fn sync(&mut self, id: InodeId, last_change: u64) -> Result<(), Errno> {
        let fails = self.agenda.random.f64() < self.conditions.sync_errors;
        match &mut self.disk.inode(id).body {
            Body::File(data) => data.sync(last_change, || fails && self.agenda.random.bool()),
            _ if fails => {}
            _ => self.disk.sync_names(id, last_change),
        }
        if fails { Err(libc::EIO) } else { Ok(()) }
    }

    fn lock(&mut self, file: &OpenFile, wanted: Lock) -> Result<(), Errno> {
        let own = self.opened(file)?;
        // Linux gives up the old lock before it tries for the new.
        own.lock = Lock::None;
        let inode = own.inode;
        let is_in_the_way = |other: &Opened| match (wanted, other.lock) {
            (Lock::None, _) | (_, Lock::None) | (Lock::Shared, Lock::Shared) => false,
            _ => other.inode == inode,
        };
        if self.disk.opened.values().any(is_in_the_way) {
            return Err(libc::EWOULDBLOCK);
        }
        self.opened(file)?.lock = wanted;
        Ok(())
    }

    fn allocate(&mut self, file: &OpenFile, mode: i32, start: u64, len: u64) -> Result<(), Errno> {
        let (id, end) = (self.inode_unless(file, libc::O_RDONLY, libc::EBADF)?, start + len);
        if end > LARGEST_FILE {
            return Err(libc::EFBIG);
        }
        self.change(id, |data, number, room| {
            if mode & libc::FALLOC_FL_PUNCH_HOLE != 0 {
                data.punch_hole(number, start..end);
            } else if !data.allocate(number, start..end, room) {
                return Err(libc::ENOSPC);
            } else if mode & libc::FALLOC_FL_KEEP_SIZE == 0 && end > data.len() {
                data.set_len(number, end);
            }
            Ok(())
        })
    }

    fn manage(&mut self, call: &Manage) -> Result<Answer, Errno> {
        self.path = subject(call).map(Into::into);
        let (room, disk) = (self.room(), &mut *self.disk);
        let status = |disk: &Disk, id| Ok(Answer::Status(Box::new(disk.status(id))));
        match call {
            Manage::Status { path, follow } => return status(disk, disk.find(path, *follow)?),
            Manage::FileStatus(file) => {
                let id = self.opened(file)?.inode;
                return status(self.disk, id);
            }
            Manage::ReadDir(path) => {
                let entries = disk.entries(disk.find(path, true)?)?.iter();
                let entries = entries.map(|(name, id)| (name.clone(), disk.inodes[id].body.kind()));
                return Ok(Answer::Entries(entries.collect()));
            }
            Manage::ReadLink(path) => {
                let body = &disk.inodes[&disk.find(path, false)?].body;
                let Body::Symlink(target) = body else { return Err(libc::EINVAL) };
                return Ok(Answer::Path(target.clone()));
            }
            Manage::Canonicalize(path) => {
                let place = disk.locate(path, true)?;
                return place.existing().map(|_| Answer::Path(place.path()));
            }
            Manage::SetLen { file, len } => {
                match self.inode_unless(file, libc::O_RDONLY, libc::EINVAL)? {
                    _ if *len > LARGEST_FILE => return Err(libc::EFBIG),
                    id => self.change(id, |data, number, _| data.set_len(number, *len)),
                }
            }
            Manage::Allocate { file, mode, offset, len } => {
                self.allocate(file, *mode, *offset, *len)?;
            }
            Manage::SetMode { path, mode } => {
                let id = disk.find(path, true)?;
                disk.inode(id).permissions = mode & 0o7777;
            }
            Manage::SetFileMode { file, mode } => {
                let id = self.opened(file)?.inode;
                self.disk.inode(id).permissions = mode & 0o7777;
            }
            Manage::Rename { from, to } => disk.rename(from, to)?,
            Manage::RemoveFile(path) => disk.remove_file(path)?,
            Manage::CreateDir { path, recursive: false } => disk.create_dir(path, room)?,
            Manage::CreateDir { path, recursive: true } => disk.create_dir_all(path, room)?,
            Manage::RemoveDir { path, recursive: false } => disk.remove_dir(path)?,
            Manage::RemoveDir { path, recursive: true } => disk.remove_dir_all(path)?,
            Manage::HardLink { original, link } => disk.hard_link(original, link)?,
            Manage::Symlink { original, link } => disk.symlink(original, link, room)?,
        }
        Ok(Answer::None)
    }
}

/// The name that a call changes.
fn subject(call: &Manage) -> Option<&Path> {
    match call {
        Manage::Rename { to: path, .. }
        | Manage::RemoveFile(path)
        | Manage::CreateDir { path, .. }
        | Manage::RemoveDir { path, .. }
        | Manage::HardLink { link: path, .. }
        | Manage::Symlink { link: path, .. } => Some(path),
        _ => None,
    }
}

fn joined(payload: &Payload) -> Vec<u8> {
    Vec::from_iter(payload.parts()).concat()
}

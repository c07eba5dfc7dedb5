//! Changing names, and which of those changes a power cut keeps.

use super::data::survivors;
use super::paths::Place;
use super::{Body, Disk, Entries, InodeId};
use crate::driver::sim::Errno;
use std::ffi::OsString;
use std::mem;
use std::path::{Path, PathBuf};

/// Past this many changes, the oldest reach the disk without a sync.
const MOST_UNSYNCED: usize = 1024;

struct Edit {
    directory: InodeId,
    name: OsString,
    /// `None` removes the name.
    to: Option<InodeId>,
}

impl Edit {
    /// Returns what had the name.
    fn apply(&self, entries: &mut Entries) -> Option<InodeId> {
        match self.to {
            Some(id) => entries.insert(self.name.clone(), id),
            None => entries.remove(&self.name),
        }
    }
}

/// What one call did to the names of `subject`. It reaches the disk whole or not at all.
pub(super) struct NameChange {
    number: u64,
    subject: InodeId,
    edits: Vec<Edit>,
    /// It moves or removes a directory. Out of order, that could cut off what was moved out of it.
    follows_all: bool,
    /// The last name that it edits, for the timeline.
    path: PathBuf,
}

impl NameChange {
    pub(super) fn inodes(&self) -> impl Iterator<Item = InodeId> {
        self.edits.iter().map(|edit| edit.directory).chain([self.subject])
    }

    /// Whether it can be on the disk only if `earlier` is.
    fn depends_on(&self, earlier: &NameChange) -> bool {
        let is_shared = |ours: &Edit| {
            earlier.edits.iter().any(|it| it.directory == ours.directory && it.name == ours.name)
        };
        self.follows_all || self.subject == earlier.subject || self.edits.iter().any(is_shared)
    }
}

impl Disk {
    /// Takes the name at `from` away from `subject`, and gives it the one at `to`.
    fn change_names(&mut self, subject: InodeId, from: Option<&Place>, to: Option<&Place>) {
        let edit = |place: &Place, to| {
            let name = place.name.clone().expect("the caller has refused `.` and `..`");
            Edit { directory: place.directory(), name, to }
        };
        let edits = [to.map(|to| edit(to, Some(subject))), from.map(|from| edit(from, None))];
        let change = NameChange {
            number: self.next_number(),
            subject,
            edits: edits.into_iter().flatten().collect(),
            follows_all: from.is_some() && self.is_directory(subject),
            path: to.or(from).map(Place::path).unwrap_or_default(),
        };
        if to.is_some() {
            let inode = self.inode(subject);
            (inode.links, inode.path) = (inode.links + 1, change.path.as_path().into());
        }
        for edit in &change.edits {
            self.inode(edit.directory).modified = self.now;
            if let Body::Directory { cached, .. } = &mut self.inode(edit.directory).body
                && let Some(old) = edit.apply(cached)
            {
                self.inode(old).links -= 1;
                self.free_if_unused(old);
            }
        }
        self.unsynced_names.push_back(change);
        if self.unsynced_names.len() > MOST_UNSYNCED {
            self.unsynced_names.pop_front().inspect(|oldest| self.persist(oldest));
        }
        if self.inodes.len() >= self.sweep_at {
            self.sweep();
        }
    }

    fn persist(&mut self, change: &NameChange) {
        for edit in &change.edits {
            if let Body::Directory { durable, .. } = &mut self.inode(edit.directory).body {
                edit.apply(durable);
            }
        }
    }

    /// Puts a directory's changes up to number `last` on the disk, with those that they depend on.
    pub(super) fn sync_names(&mut self, directory: InodeId, last: u64) {
        let mut due = Vec::<NameChange>::new();
        for change in mem::take(&mut self.unsynced_names).into_iter().rev() {
            let is_its_own = change.edits.iter().any(|edit| edit.directory == directory);
            if is_its_own && change.number <= last || due.iter().any(|it| it.depends_on(&change)) {
                due.push(change);
            } else {
                self.unsynced_names.push_front(change);
            }
        }
        due.iter().rev().for_each(|change| self.persist(change));
    }

    /// Decides the fate of each change that was not synced. Returns a line for each that is lost.
    pub(super) fn lose_names(&mut self, random: &mut fastrand::Rng) -> Vec<String> {
        let (mut survives, mut lost) = (survivors(self.unsynced_names.len(), random), Vec::new());
        for change in mem::take(&mut self.unsynced_names) {
            if survives() && !lost.iter().any(|earlier| change.depends_on(earlier)) {
                self.persist(&change);
            } else {
                lost.push(change);
            }
        }
        let line = |NameChange { edits, path, .. }: &NameChange| {
            let what = if edits[0].to.is_some() { "name" } else { "removal of" };
            format!("loses the unsynced {what} {}", path.display())
        };
        lost.iter().map(line).collect()
    }

    /// Gives something new a name. `room` is in sectors.
    pub(super) fn create(
        &mut self,
        at: &Place,
        body: Body,
        permissions: u32,
        room: u64,
    ) -> Result<InodeId, Errno> {
        match at.found {
            Some(_) => return Err(libc::EEXIST),
            None if room == 0 => return Err(libc::ENOSPC),
            None => {}
        }
        let id = self.add(body, PathBuf::new(), permissions);
        self.change_names(id, None, Some(at));
        Ok(id)
    }

    pub(super) fn create_dir(&mut self, path: &Path, room: u64) -> Result<(), Errno> {
        self.create(&self.locate(path, false)?, Body::directory(), 0o755, room).map(drop)
    }

    pub(super) fn create_dir_all(&mut self, path: &Path, room: u64) -> Result<(), Errno> {
        if path.as_os_str().is_empty() {
            return Ok(());
        }
        let mut created = self.create_dir(path, room);
        if let (Err(libc::ENOENT), Some(parent)) = (created, path.parent()) {
            self.create_dir_all(parent, room)?;
            created = self.create_dir(path, room);
        }
        if self.find(path, true).is_ok_and(|id| self.is_directory(id)) { Ok(()) } else { created }
    }

    pub(super) fn symlink(&mut self, target: &Path, at: &Path, room: u64) -> Result<(), Errno> {
        if target.as_os_str().is_empty() {
            return Err(libc::ENOENT);
        }
        self.create(&self.locate(at, false)?, Body::Symlink(target.into()), 0o777, room).map(drop)
    }

    pub(super) fn hard_link(&mut self, original: &Path, at: &Path) -> Result<(), Errno> {
        let (id, at) = (self.find(original, false)?, self.locate(at, false)?);
        match at.found {
            Some(_) => return Err(libc::EEXIST),
            None if self.is_directory(id) => return Err(libc::EPERM),
            None => self.change_names(id, None, Some(&at)),
        }
        Ok(())
    }

    pub(super) fn remove_file(&mut self, path: &Path) -> Result<(), Errno> {
        let place = self.locate(path, false)?;
        match place.existing()? {
            id if self.is_directory(id) => return Err(libc::EISDIR),
            id => self.change_names(id, Some(&place), None),
        }
        Ok(())
    }

    pub(super) fn remove_dir(&mut self, path: &Path) -> Result<(), Errno> {
        let place = self.locate(path, false)?;
        match place.existing()? {
            _ if place.name.is_none() => return Err(libc::EINVAL),
            id if !self.entries(id)?.is_empty() => return Err(libc::ENOTEMPTY),
            id => self.change_names(id, Some(&place), None),
        }
        Ok(())
    }

    pub(super) fn remove_dir_all(&mut self, path: &Path) -> Result<(), Errno> {
        let place = self.locate(path, false)?;
        let (id, real_path) = (place.existing()?, place.path());
        if matches!(self.inode(id).body, Body::Symlink(_)) {
            return self.remove_file(path);
        }
        for (name, id) in self.entries(id)?.clone() {
            let remove =
                if self.is_directory(id) { Disk::remove_dir_all } else { Disk::remove_file };
            remove(self, &real_path.join(name))?;
        }
        self.remove_dir(path)
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> Result<(), Errno> {
        let (from, to) = (self.locate(from, false)?, self.locate(to, false)?);
        if from.name.is_none() || to.name.is_none() {
            return Err(libc::EBUSY);
        }
        let id = from.existing()?;
        match (self.is_directory(id), to.found.map(|other| (other, self.entries(other)))) {
            (false, _) if to.wants_directory => return Err(libc::ENOTDIR),
            _ if to.is_below(id) => return Err(libc::EINVAL),
            (_, Some((other, _))) if from.is_below(other) => return Err(libc::ENOTEMPTY),
            (_, Some((other, _))) if other == id => {}
            (true, Some((_, Err(not_a_directory)))) => return Err(not_a_directory),
            (false, Some((_, Ok(_)))) => return Err(libc::EISDIR),
            (true, Some((_, Ok(entries)))) if !entries.is_empty() => return Err(libc::ENOTEMPTY),
            _ => self.change_names(id, Some(&from), Some(&to)),
        }
        Ok(())
    }
}

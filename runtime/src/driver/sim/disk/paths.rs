//! Following a path. The working directory is the root.

use super::{Body, Disk, InodeId, ROOT};
use crate::driver::sim::Errno;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Linux's limits.
const LONGEST_NAME: usize = 255;
const LONGEST_PATH: usize = 4095;
const MOST_SYMLINKS: u32 = 40;

/// Where a path leads.
pub(super) struct Place {
    /// The directories on the way, from the root.
    trail: Vec<(InodeId, OsString)>,
    /// `None` if the path is the root, or ends in `.` or `..`.
    pub(super) name: Option<OsString>,
    pub(super) found: Option<InodeId>,
    /// The path ends in a slash.
    pub(super) wants_directory: bool,
}

impl Place {
    pub(super) fn directory(&self) -> InodeId {
        self.trail.last().map_or(ROOT, |(id, _)| *id)
    }

    pub(super) fn is_below(&self, directory: InodeId) -> bool {
        self.trail.iter().any(|(id, _)| *id == directory)
    }

    pub(super) fn existing(&self) -> Result<InodeId, Errno> {
        self.found.ok_or(libc::ENOENT)
    }

    /// Absolute, and with no symbolic link on the way.
    pub(super) fn path(&self) -> PathBuf {
        let mut path = PathBuf::from("/");
        path.extend(self.trail.iter().map(|(_, name)| name).chain(&self.name));
        path
    }
}

/// The last comes first.
fn parts(path: &Path) -> impl Iterator<Item = &OsStr> {
    let parts = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
    parts.filter(|part| !part.is_empty()).map(OsStr::from_bytes)
}

impl Disk {
    /// `follow` says whether a symbolic link at the end is followed too.
    pub(super) fn locate(&self, path: &Path, follow: bool) -> Result<Place, Errno> {
        let bytes = path.as_os_str().as_bytes();
        match bytes.len() {
            0 => return Err(libc::ENOENT),
            _ if bytes.contains(&0) => return Err(libc::EINVAL),
            1..=LONGEST_PATH => {}
            _ => return Err(libc::ENAMETOOLONG),
        }
        let wants_directory = bytes.ends_with(b"/");
        let mut place = Place { trail: Vec::new(), name: None, found: None, wants_directory };
        let (mut rest, mut symlinks) = (Vec::from_iter(parts(path)), 0);
        while let Some(name) = rest.pop() {
            if name == "." || name == ".." {
                place.trail.pop_if(|_| name == "..");
                continue;
            }
            if name.len() > LONGEST_NAME {
                return Err(libc::ENAMETOOLONG);
            }
            let found = self.entries(place.directory())?.get(name).copied();
            match found.map(|id| (id, &self.inodes[&id].body)) {
                Some((_, Body::Symlink(target))) if follow || !rest.is_empty() => {
                    symlinks += 1;
                    if symlinks > MOST_SYMLINKS {
                        return Err(libc::ELOOP);
                    }
                    place.trail.retain(|_| target.is_relative());
                    rest.extend(parts(target));
                }
                Some((_, Body::File(_) | Body::Symlink(_)))
                    if wants_directory || !rest.is_empty() =>
                {
                    return Err(libc::ENOTDIR);
                }
                _ if rest.is_empty() => {
                    return Ok(Place { name: Some(name.to_owned()), found, ..place });
                }
                Some((id, _)) => place.trail.push((id, name.to_owned())),
                None => return Err(libc::ENOENT),
            }
        }
        Ok(Place { found: Some(place.directory()), ..place })
    }

    pub(super) fn find(&self, path: &Path, follow: bool) -> Result<InodeId, Errno> {
        self.locate(path, follow)?.existing()
    }
}

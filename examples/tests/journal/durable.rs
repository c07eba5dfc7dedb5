//! The journal's steps to durability, with a bug planted on request.

use crate::original;
use ringfence::fs::File;
use std::io;
use std::path::Path;

#[derive(Clone, Copy)]
pub(crate) enum Bug {
    MissingSync,
    MissingDirectorySync,
    AnswerBeforeQuorum,
}

impl Bug {
    /// A host has the bug if its name begins with this. So tests can run side by side.
    pub(crate) fn prefix(self) -> &'static str {
        ["no-sync.", "no-directory-sync.", "no-quorum."][self as usize]
    }

    fn is_planted(self) -> bool {
        ringfence::sim::this_host().name().starts_with(self.prefix())
    }
}

pub(crate) async fn sync_records(file: &File) -> io::Result<()> {
    if Bug::MissingSync.is_planted() { Ok(()) } else { original::sync_records(file).await }
}

pub(crate) async fn sync_names(dir: &Path) -> io::Result<()> {
    if Bug::MissingDirectorySync.is_planted() { Ok(()) } else { original::sync_names(dir).await }
}

pub(crate) fn followers_needed(followers: usize) -> usize {
    if Bug::AnswerBeforeQuorum.is_planted() { 0 } else { original::followers_needed(followers) }
}

//! The three steps that an acknowledgement rests on. The tests leave out each in turn, to show that
//! the simulator notices.

use ringfence::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub(crate) async fn sync_records(file: &File) -> io::Result<()> {
    file.sync_data().await
}

/// Syncs the names in `dir`, and those that lead to it on the same file system.
pub(crate) async fn sync_names(dir: &Path) -> io::Result<()> {
    let (dir, device) = (fs::canonicalize(dir).await?, fs::metadata(dir).await?.dev());
    fs::sync_dir(&dir).await?;
    for above in dir.ancestors().skip(1) {
        match File::open(above).await {
            Ok(above) if above.metadata().await?.dev() == device => above.sync_all().await?,
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            // The journal has made no name there.
            _ => break,
        }
    }
    Ok(())
}

/// How many followers make a majority, together with the leader.
pub(crate) fn followers_needed(followers: usize) -> usize {
    followers.div_ceil(2)
}

use ringfence::fs::{self, File};
use ringfence_testkit::*;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, SystemTime};

#[test]
fn a_directory_is_listed_in_order_with_the_kind_of_each_entry() {
    with_real_pools(async |_| {
        let dir = scratch();
        let not_text = OsStr::from_bytes(b"d\xff");
        fs::write(dir.join("").join(not_text), "").await?;
        fs::create_dir(dir.join("b")).await?;
        fs::symlink("b", dir.join("c")).await?;
        nix::unistd::mkfifo(&dir.join("a"), nix::sys::stat::Mode::S_IRWXU)?;
        let [a, b, c, d] = &fs::read_dir(dir.join("")).await?[..] else { panic!("not four") };
        assert!(a.file_type().is_fifo() && b.file_type().is_dir() && c.file_type().is_symlink());
        assert!(d.file_type().is_file() && d.file_name() == not_text && b.path() == dir.join("b"));
        assert!(fs::read_dir(b.path()).await?.is_empty());
        assert_eq!(fs::read_dir(d.path()).await.unwrap_err().kind(), ErrorKind::NotADirectory);
        assert_eq!(fs::create_dir(b.path()).await.unwrap_err().kind(), ErrorKind::AlreadyExists);

        fs::sync_dir(b.path()).await?;
        fs::sync_dir("").await?;
        assert_eq!(fs::sync_dir(d.path()).await.unwrap_err().kind(), ErrorKind::NotADirectory);
        Ok(())
    });
}

#[test]
fn links_are_followed_only_where_that_is_promised() {
    with_real_pools(async |_| {
        let dir = scratch();
        let (kept, link) = (&dir.join("kept"), &dir.join("tree/inner/link"));
        fs::create_dir_all(dir.join("tree/inner")).await?;
        fs::symlink(kept, link).await?;
        assert!(!fs::try_exists(link).await? && fs::symlink_metadata(link).await?.is_symlink());
        fs::create_dir(kept).await?;
        fs::write(kept.join("file"), "").await?;
        assert!(fs::try_exists(link).await? && fs::metadata(link).await?.is_dir());
        assert_eq!(fs::read_link(link).await?, *kept);
        assert_eq!(fs::canonicalize(link).await?, kept.canonicalize()?);
        fs::remove_dir_all(dir.join("tree")).await?;
        assert!(!dir.join("tree").exists() && kept.join("file").exists());
        Ok(())
    });
}

#[test]
fn metadata_agrees_with_the_standard_library() {
    fn numbers(it: &impl MetadataExt) -> ([i64; 6], [u64; 7], [u32; 3]) {
        let times =
            [it.atime(), it.atime_nsec(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()];
        let sizes =
            [it.dev(), it.ino(), it.nlink(), it.rdev(), it.size(), it.blksize(), it.blocks()];
        (times, sizes, [it.mode(), it.uid(), it.gid()])
    }
    with_real_pools(async |_| {
        let dir = scratch();
        std::fs::write(dir.join("file"), "text")?;
        let before_1970 = SystemTime::UNIX_EPOCH - Duration::from_millis(1500);
        std::fs::File::open(dir.join("file"))?.set_modified(before_1970)?;
        for path in [dir.join("file"), dir.join(""), "/dev/full".into()] {
            let theirs = std::fs::metadata(&path)?;
            for ours in [fs::metadata(&path).await?, File::open(&path).await?.metadata().await?] {
                assert_eq!(numbers(&ours), numbers(&theirs));
                assert_eq!(
                    (ours.modified()?, ours.accessed()?),
                    (theirs.modified()?, theirs.accessed()?)
                );
                assert_eq!(
                    (ours.created().ok(), ours.permissions()),
                    (theirs.created().ok(), theirs.permissions())
                );
            }
        }
        Ok(())
    });
}

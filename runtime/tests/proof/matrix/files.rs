//! Rows for files. The kernel cannot stop these, so their scope has to wait for them.

use super::streams::{FLOOD, MESSAGE};
use super::{Needs, Row, Seen};
use ringfence::buf::Pool;
use ringfence::fs::File;
use ringfence_testkit::{Scratch, evict, scratch};
use std::os::unix::fs::OpenOptionsExt;
use std::{fs, io};

/// A file that holds [`MESSAGE`].
pub(super) struct Fixture {
    directory: Scratch,
    file: File,
}

impl Fixture {
    fn new() -> Fixture {
        let directory = scratch();
        fs::write(directory.join("file"), MESSAGE).unwrap();
        let file = fs::File::options().read(true).write(true).open(directory.join("file"));
        Fixture { directory, file: File::from_std(file.unwrap()).unwrap() }
    }

    fn contents(&self) -> Vec<u8> {
        fs::read(self.directory.join("file")).unwrap()
    }
}

/// Defines a row from its operation, and a check of what the file holds afterwards.
macro_rules! file_row {
    ($name:ident, |$it:ident, $pool:pat_param| $call:expr, |$contents:ident, $seen:pat_param| $check:expr) => {
        pub(super) struct $name(Fixture);

        impl Row for $name {
            const NEEDS: Needs = Needs::Nothing;

            async fn new() -> Self {
                $name(Fixture::new())
            }

            async fn call(&self, $pool: Pool<'_>) -> io::Result<()> {
                let $it = &self.0;
                $call
            }

            async fn verify(self, _: Pool<'_>, $seen: Seen) {
                let $contents = self.0.contents();
                assert!($check, "the file holds {} bytes", $contents.len());
            }
        }
    };
}

// An open that is lost shows in the count of descriptors.
file_row!(Open, |it, _| File::open(it.directory.join("file")).await.map(drop), |contents, _| {
    contents == MESSAGE
});
file_row!(
    Read,
    |it, pool| it.file.read_at(pool, 0).await.map(|buf| assert_eq!(&*buf.unwrap(), MESSAGE)),
    |contents, _| contents == MESSAGE
);
file_row!(
    ColdRead,
    |it, pool| {
        evict(&it.directory.join("file"), 0);
        it.file.read_at(pool, 0).await.map(|buf| assert_eq!(&*buf.unwrap(), MESSAGE))
    },
    |contents, _| contents == MESSAGE
);
file_row!(
    DirectRead,
    |it, pool| {
        let mut options = fs::File::options();
        let file = options.read(true).custom_flags(libc::O_DIRECT).open(it.directory.join("file"));
        let buf = File::from_std(file?)?.read_at(pool, 1).await?;
        assert_eq!(*buf.unwrap(), MESSAGE[1..]);
        Ok(())
    },
    |contents, _| contents == MESSAGE
);
file_row!(Write, |it, _| it.file.write_all_at(&FLOOD[..65_536], 0).await, |contents, seen| {
    is_all_or_nothing(&contents, &FLOOD[..65_536], seen)
});
file_row!(
    WriteVectored,
    |it, _| it.file.write_vectored_at(FLOOD[..65_536].chunks(1000), 0).await,
    |contents, seen| is_all_or_nothing(&contents, &FLOOD[..65_536], seen)
);
file_row!(Append, |it, _| it.file.append(MESSAGE).await.map(drop), |contents, seen| {
    is_all_or_nothing(&contents, &MESSAGE.repeat(2), seen)
});
file_row!(Allocate, |it, _| it.file.allocate(MESSAGE.len() as u64, 9).await, |contents, seen| {
    is_all_or_nothing(&contents, &[MESSAGE, &[0; 9]].concat(), seen)
});
file_row!(Sync, |it, _| it.file.sync_data().await, |contents, _| contents == MESSAGE);
file_row!(
    Rename,
    |it, _| {
        fs::write(it.directory.join("draft"), b"new")?;
        ringfence::fs::rename(it.directory.join("draft"), it.directory.join("file")).await
    },
    |contents, seen| is_all_or_nothing(&contents, b"new", seen)
);
// A listing that is lost shows in the count of descriptors.
file_row!(
    ReadDir,
    |it, _| ringfence::fs::read_dir(it.directory.join(""))
        .await
        .map(|all| assert_eq!(all.len(), 1)),
    |contents, _| contents == MESSAGE
);

fn is_all_or_nothing(contents: &[u8], changed: &[u8], seen: Seen) -> bool {
    match seen {
        Seen::Success => contents == changed,
        Seen::Cancelled => contents == MESSAGE,
        Seen::Nothing => contents == MESSAGE || contents == changed,
    }
}

/// A wait for a lock that the peer holds.
pub(super) struct Lock {
    ours: Fixture,
    peer: fs::File,
}

impl Row for Lock {
    const ANSWER_STANDS: bool = false;

    async fn new() -> Self {
        let ours = Fixture::new();
        let peer = fs::File::open(ours.directory.join("file")).unwrap();
        peer.lock().unwrap();
        Lock { ours, peer }
    }

    async fn call(&self, _: Pool<'_>) -> io::Result<()> {
        self.ours.file.lock().await
    }

    async fn oblige(&self, _: Pool<'_>) {
        self.peer.unlock().unwrap();
    }

    async fn verify(self, _: Pool<'_>, seen: Seen) {
        assert_eq!(self.peer.try_lock().is_err(), seen == Seen::Success, "G4");
    }
}

//! Rows for files. The kernel cannot stop these, so their scope has to wait for them.

use super::streams::{FLOOD, MESSAGE};
use super::{Needs, Row, Seen};
use ringfence::buf::Pool;
use ringfence::fs::File;
use ringfence_testkit::{Scratch, scratch};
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
file_row!(Write, |it, _| it.file.write_all_at(&FLOOD[..65_536], 0).await, |contents, seen| {
    match seen {
        Seen::Success => contents == FLOOD[..65_536],
        Seen::Cancelled => contents == MESSAGE,
        Seen::Nothing => contents == MESSAGE || contents == FLOOD[..65_536],
    }
});
file_row!(Sync, |it, _| it.file.sync_data().await, |contents, _| contents == MESSAGE);
file_row!(
    Rename,
    |it, _| {
        fs::write(it.directory.join("draft"), b"new")?;
        ringfence::fs::rename(it.directory.join("draft"), it.directory.join("file")).await
    },
    |contents, seen| match seen {
        Seen::Success => contents == b"new",
        Seen::Cancelled => contents == MESSAGE,
        Seen::Nothing => contents == MESSAGE || contents == b"new",
    }
);

//! The log on one disk: recovering it, reading it and adding to it.

use crate::durable;
use crate::format::{self, HEADER_LEN, MAX_BATCH, Position};
use ringfence::buf::Pool;
use ringfence::fs::{self, File, OpenOptions};
use ringfence::time::within;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A process that was killed can hold its lock a moment longer.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// Any core may read it, and one task writes.
pub(crate) struct Store {
    _lock: File,
    path: PathBuf,
    file: File,
    /// The end of each record that has been synced, by its number.
    ends: Mutex<Vec<Position>>,
    newest_mark: AtomicUsize,
}

impl Store {
    /// Creates the log, or checks all of it and cuts off a torn tail.
    pub(crate) async fn open(dir: &Path, pool: Pool<'_>) -> io::Result<Store> {
        fs::create_dir_all(dir).await?;
        let (lock, path) = (File::open(dir).await?, dir.join("records"));
        let Ok(locked) = within(LOCK_PATIENCE, lock.lock()).await else {
            let message = "another journal uses it: stop that, or name another directory";
            return Err(io::Error::new(ErrorKind::ResourceBusy, message));
        };
        locked?;
        if !fs::try_exists(&path).await? {
            let draft = File::create(path.with_extension("new")).await?;
            draft.write_all_at(format::new_header(), 0).await?;
            draft.sync_all().await?;
            fs::rename(path.with_extension("new"), &path).await?;
        }
        // At every start, since the last may have been killed just before this.
        durable::sync_names(dir).await?;
        let file = OpenOptions::new().read(true).write(true).open(&path).await?;
        let (ends, newest_mark) = (Mutex::new(vec![Position::START]), AtomicUsize::new(0));
        let store = Store { _lock: lock, path, file, ends, newest_mark };
        store.recover(pool).await?;
        Ok(store)
    }

    async fn recover(&self, pool: Pool<'_>) -> io::Result<()> {
        let len = self.file.metadata().await?.len();
        let read = |offset: u64, most: usize| {
            self.file.read_exact_at(pool, most.min(len.saturating_sub(offset) as usize), offset)
        };
        let header = format::read_header(&read(0, HEADER_LEN).await?);
        let (synced, newest_mark) = header.map_err(|why| self.unusable(&why))?;
        self.newest_mark.store(newest_mark, Ordering::Relaxed);
        loop {
            let start = self.end();
            let bytes = read(start.offset, MAX_BATCH).await?;
            let ends = start.decode(&bytes);
            let Some(end) = ends.last() else { break };
            if end.offset > synced {
                // After a sync that failed, Linux shows bytes that it will never store by itself.
                let from = synced.max(start.offset);
                let range = (from - start.offset) as usize..(end.offset - start.offset) as usize;
                self.file.write_all_at(bytes[range].to_vec(), from).await?;
            }
            self.ends().extend(ends);
        }
        let end = self.end();
        if end.offset < synced {
            return Err(self.damage_after(end));
        }
        if end.offset < len {
            log::warn!(
                "cut off a torn tail of {} bytes after record {}",
                len - end.offset,
                end.number
            );
            self.discard().await?;
        }
        self.commit(Vec::new()).await
    }

    fn unusable(&self, why: &str) -> io::Error {
        let remedy = "restore it from a backup or another replica";
        io::Error::new(
            ErrorKind::InvalidData,
            format!("cannot use {:?}: {why}; {remedy}", self.path),
        )
    }

    fn damage_after(&self, Position { number, offset, .. }: Position) -> io::Error {
        self.unusable(&format!("record {} at byte {offset} is damaged or missing", number + 1))
    }

    fn ends(&self) -> MutexGuard<'_, Vec<Position>> {
        self.ends.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn end(&self) -> Position {
        *self.ends().last().unwrap_or(&Position::START)
    }

    /// The end of the record with this number. That of 0 is the start.
    pub(crate) fn end_of(&self, number: usize) -> Option<Position> {
        self.ends().get(number).copied()
    }

    /// The end of as many records after `start` as fit in one batch.
    pub(crate) fn batch_end(&self, start: Position) -> Position {
        let ends = self.ends();
        ends[ends.partition_point(|end| end.offset <= start.offset + MAX_BATCH as u64) - 1]
    }

    /// The records between two of its positions, as they are stored.
    pub(crate) async fn read(
        &self,
        pool: Pool<'_>,
        start: Position,
        end: Position,
    ) -> io::Result<Vec<u8>> {
        let len = (end.offset - start.offset) as usize;
        let bytes = self.file.read_exact_at(pool, len, start.offset).await?;
        match start.decode(&bytes).pop().unwrap_or(start) {
            good if good == end => Ok(bytes.to_vec()),
            good => Err(self.damage_after(good)),
        }
    }

    /// Writes records after the last. They count once they are committed.
    pub(crate) async fn write(&self, records: Vec<u8>) -> io::Result<()> {
        self.file.write_all_at(records, self.end().offset).await
    }

    /// Removes what has been written and not committed.
    pub(crate) async fn discard(&self) -> io::Result<()> {
        self.file.set_len(self.end().offset).await
    }

    /// Syncs the records that have been written. If that fails, only a new start makes the file safe.
    pub(crate) async fn commit(&self, ends: Vec<Position>) -> io::Result<()> {
        durable::sync_records(&self.file).await?;
        self.ends().extend(ends);
        // The next sync stores the mark. Until then, and if this fails, the other one is still true.
        let (index, mark) =
            (1 - self.newest_mark.load(Ordering::Relaxed), format::mark(self.end().offset));
        if self.file.write_all_at(mark, format::mark_offset(index)).await.is_ok() {
            self.newest_mark.store(index, Ordering::Relaxed);
        }
        Ok(())
    }
}

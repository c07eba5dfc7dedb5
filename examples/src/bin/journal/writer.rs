//! Group commit: all that has queued up during one sync shares the next.

use crate::api::Refusal;
use crate::format::{MAX_BATCH, Position};
use crate::store::Store;
use axum::http::StatusCode;
use bytes::Bytes;
use ringfence::fs;
use ringfence::remote::{OneshotSender, Receiver, watch};
use std::io::{self, ErrorKind};
use std::path::Path;

/// An empty file, which says that a leader has sent records here.
const FOLLOWER: &str = "follower";

pub(crate) enum Entry {
    Record(Bytes),
    /// A leader's records, as it stores them. They are taken only if the log ends at `start`.
    Copies {
        start: Position,
        records: Bytes,
    },
}

/// An entry, and who waits to hear where the log ends after it.
pub(crate) type Job = (Entry, OneshotSender<Result<Position, Refusal>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Alone,
    Leader,
    Follower,
}

pub(crate) struct Writer<'a> {
    store: &'a Store,
    dir: &'a Path,
    role: Role,
    /// The batch that is being gathered.
    bytes: Vec<u8>,
    ends: Vec<Position>,
}

impl<'a> Writer<'a> {
    pub(crate) async fn new(
        store: &'a Store,
        dir: &'a Path,
        leads: bool,
    ) -> io::Result<Writer<'a>> {
        let role = match leads {
            true => Role::Leader,
            false if fs::try_exists(dir.join(FOLLOWER)).await? => Role::Follower,
            false => Role::Alone,
        };
        Ok(Writer { store, dir, role, bytes: Vec::new(), ends: Vec::new() })
    }

    /// Runs until it is cancelled, or the disk fails in a way that needs a new start. It shows the
    /// number of the last record in `synced`.
    pub(crate) async fn run(
        mut self,
        jobs: &Receiver<Job>,
        synced: &watch::Sender<usize>,
    ) -> io::Result<()> {
        while let Some(first) = jobs.recv().await? {
            let (mut next, mut answers) = (Some(first), Vec::new());
            while let Some((entry, waiter)) = next {
                answers.push((waiter, self.add(entry).await));
                next = (self.bytes.len() < MAX_BATCH).then(|| jobs.try_recv()).flatten();
            }
            let stored = self.flush().await?;
            synced.send(self.store.end().number);
            for (waiter, answer) in answers {
                // A client that has left has lost nothing that it was promised.
                let _ = waiter.send(stored.clone().and(answer));
            }
        }
        Ok(())
    }

    fn end(&self) -> Position {
        self.ends.last().copied().unwrap_or_else(|| self.store.end())
    }

    async fn add(&mut self, entry: Entry) -> Result<Position, Refusal> {
        let conflict = |why: &str| Err((StatusCode::CONFLICT, format!("{why}\n")));
        match (entry, self.role) {
            (Entry::Record(_), Role::Follower) => {
                return conflict("this is a follower: send records to its leader");
            }
            (Entry::Record(record), _) => {
                let end = self.end().encode(&record, &mut self.bytes);
                self.ends.push(end);
            }
            (Entry::Copies { .. }, Role::Leader) => {
                return conflict("this is a leader: start a follower with no --replica");
            }
            (Entry::Copies { start, records }, _) if start == self.end() && !records.is_empty() => {
                let ends = start.decode(&records);
                if ends.last().map(|end| end.offset - start.offset) != Some(records.len() as u64) {
                    return Err((StatusCode::BAD_REQUEST, "the records are damaged\n".into()));
                }
                self.follow().await.map_err(|error| not_stored(&error))?;
                self.bytes.extend(records);
                self.ends.extend(ends);
            }
            (Entry::Copies { .. }, _) => {}
        }
        Ok(self.end())
    }

    /// A record of its own would make its log differ from the leader's, so it takes none from now on.
    async fn follow(&mut self) -> io::Result<()> {
        if self.role != Role::Follower {
            fs::write(self.dir.join(FOLLOWER), "").await?;
            fs::sync_dir(self.dir).await?;
            self.role = Role::Follower;
        }
        Ok(())
    }

    /// The inner error costs only this batch.
    async fn flush(&mut self) -> io::Result<Result<(), Refusal>> {
        let (bytes, ends) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.ends));
        if bytes.is_empty() {
            return Ok(Ok(()));
        }
        match self.store.write(bytes).await {
            Ok(()) => self.store.commit(ends).await.map(Ok),
            Err(error) => self.store.discard().await.map(|()| Err(not_stored(&error))),
        }
    }
}

fn not_stored(error: &io::Error) -> Refusal {
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            let why = format!("the disk is full ({error}): make room, and send the record again\n");
            (StatusCode::INSUFFICIENT_STORAGE, why)
        }
        _ => (StatusCode::INTERNAL_SERVER_ERROR, format!("cannot write the record: {error}\n")),
    }
}

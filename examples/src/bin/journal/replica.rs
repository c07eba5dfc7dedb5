//! The leader's side of replication.

use crate::durable;
use crate::format::Position;
use crate::store::Store;
use axum::body::Body;
use axum::http::Request;
use ringfence::buf::Pool;
use ringfence::remote::watch;
use ringfence::time::sleep;
use ringfence::{Cancelled, scope};
use ringfence_net::http::Client;
use std::io;
use std::time::Duration;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The longest answer that a follower may give.
const MAX_ANSWER: usize = 1024;

pub(crate) struct Replica {
    address: String,
    /// The number of the last record that it has synced.
    synced: watch::Sender<usize>,
}

/// Waits until a majority has the record `number`, which the leader has.
pub(crate) async fn majority_has(replicas: &[Replica], number: usize) -> io::Result<()> {
    let needed = durable::followers_needed(replicas.len());
    if needed > 0 {
        let has_it = async |replica: &Replica| -> io::Result<_> {
            Ok(replica.synced.subscribe().wait_for(|&synced| synced >= number).await?)
        };
        scope("majority").quorum(needed, replicas.iter().map(has_it)).await?;
    }
    Ok(())
}

impl Replica {
    pub(crate) fn new(address: String) -> Replica {
        Replica { address, synced: watch::channel(0).0 }
    }

    /// Sends it whatever it lacks, until this is cancelled. `own` shows the leader's last record.
    pub(crate) async fn feed(
        &self,
        store: &Store,
        mut own: watch::Receiver<usize>,
        client: &Client,
        pool: Pool<'_>,
    ) -> Result<(), Cancelled> {
        // Where its log ends, if that is known, and what was last logged about it.
        let (mut known, mut trouble) = (None::<Position>, None);
        loop {
            if let Some(end) = known {
                own.wait_for(|&own| own > end.number).await?;
            }
            match self.send(store, known.take(), client, pool).await {
                Ok(end) => {
                    self.synced.send(end.number);
                    trouble.take().inspect(|_| log::info!("replica {} follows", self.address));
                    known = Some(end);
                }
                Err(error) => {
                    ringfence::task::check_cancelled()?;
                    let error = error.to_string();
                    if trouble.replace(error.clone()).as_ref() != Some(&error) {
                        log::warn!("replica {} does not follow: {error:?}", self.address);
                    }
                    sleep(RETRY_PAUSE).await?;
                }
            }
        }
    }

    /// Sends the records after `known`, or else only asks. Returns where the follower's log ends.
    async fn send(
        &self,
        store: &Store,
        known: Option<Position>,
        client: &Client,
        pool: Pool<'_>,
    ) -> io::Result<Position> {
        let start = known.unwrap_or(Position::START);
        let end = known.map_or(start, |known| store.batch_end(known));
        let records = Body::from(store.read(pool, start, end).await?);
        let request = Request::put(format!("http://{}/copies/{start}", self.address)).body(records);
        let (head, body) = client.send(request.map_err(io::Error::other)?).await?.into_parts();
        let answer = body.bytes(MAX_ANSWER).await?;
        let answer = String::from_utf8_lossy(&answer);
        let why = match Position::parse(&answer).filter(|_| head.status.is_success()) {
            None => format!("it answered {}: {}", head.status, answer.trim_end()),
            Some(theirs) if store.end_of(theirs.number) != Some(theirs) => {
                "it has records that this log lacks: lead with the longest log, or empty its directory"
                    .to_owned()
            }
            Some(theirs) if theirs.number < end.number => "it has lost records".to_owned(),
            Some(theirs) => return Ok(theirs),
        };
        Err(io::Error::other(why))
    }
}

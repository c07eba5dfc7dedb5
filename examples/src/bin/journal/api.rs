//! Starting the journal, and its routes.

use crate::format::{MAX_BATCH, MAX_RECORD, OVERHEAD, Position};
use crate::replica::{Replica, majority_has};
use crate::store::Store;
use crate::writer::{Entry, Job, Writer};
use axum::Router;
use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use bytes::Bytes;
use ringfence::remote::{self, Receiver, Sender, watch};
use ringfence::sync::Semaphore;
use ringfence::time::timeout;
use ringfence::{CancelHandle, Cancelled, Local, Runtime, Spawner, core_count, core_index, scope};
use ringfence_net::http::{Client, HttpServer};
use ringfence_net::{Server, Stopped};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

/// The entries that may wait for the writer.
const QUEUE: usize = 1024;

/// The bytes that each core may hold of entries on their way in.
const UPLOAD_ROOM: usize = 256 << 20;

pub(crate) type Refusal = (StatusCode, String);

pub(crate) struct Settings {
    pub(crate) dir: PathBuf,
    pub(crate) replicas: Vec<String>,
    pub(crate) timeout: Duration,
}

/// What all cores share.
struct Journal {
    store: Store,
    dir: PathBuf,
    replicas: Vec<Replica>,
    timeout: Duration,
    jobs: (Sender<Job>, Receiver<Job>),
    /// The writer goes on until no core has a request left.
    cores_ended: AtomicUsize,
    all_ended: CancelHandle,
    /// Why it had to stop.
    failure: OnceLock<String>,
}

/// What the requests of one core share.
struct Core {
    journal: Arc<Journal>,
    service: Spawner,
    upload_room: Semaphore,
}

pub(crate) fn serve(server: Server, http: HttpServer, settings: &Settings) -> io::Result<Stopped> {
    let Settings { dir, replicas, timeout } = settings;
    let store = scope("open").fail_fast(async |s| Store::open(dir, s.pool()).await);
    let store = Runtime::new()?.block_on(store).map_err(|error| {
        let error = error.into_cause();
        io::Error::new(error.kind(), format!("cannot open the journal in {dir:?}: {error}"))
    })?;
    let journal = Arc::new(Journal {
        store,
        dir: dir.clone(),
        replicas: replicas.iter().cloned().map(Replica::new).collect(),
        timeout: *timeout,
        jobs: remote::channel(QUEUE),
        cores_ended: AtomicUsize::new(0),
        all_ended: CancelHandle::new(),
        failure: OnceLock::new(),
    });
    let stop = server.stop_handle();
    let http = http.timeout(timeout.saturating_add(Duration::from_secs(60)));
    let stopped = http.serve(server, |service| {
        if core_index() == Some(0) {
            let (journal, stop, scope) = (journal.clone(), stop.clone(), service.clone());
            service.spawn("journal", async move {
                if let Err(error) = journal.keep(&scope).await
                    && Cancelled::from_io(&error).is_none()
                {
                    journal.failure.get_or_init(|| error.to_string());
                    stop.stop_now();
                }
            })?;
        }
        let (journal, upload_room) = (journal.clone(), Semaphore::new(UPLOAD_ROOM));
        Ok(router(Core { journal, service: service.clone(), upload_room }))
    })?;
    let failed = |why| format!("cannot write to {dir:?} ({why}): check the disk, and start again");
    journal.failure.get().map_or(Ok(stopped), |why| Err(io::Error::other(failed(why))))
}

impl Journal {
    /// Writes the log and feeds the followers.
    async fn keep(&self, service: &Spawner) -> io::Result<()> {
        let client = Client::builder().connect_timeout(self.timeout).read_timeout(self.timeout);
        let (client, (synced, _)) =
            (&client.build(service), watch::channel(self.store.end().number));
        let tasks = scope("keep").cancel_on(&self.all_ended).fail_fast(async |s| {
            for replica in &self.replicas {
                let feed = replica.feed(&self.store, synced.subscribe(), client, s.pool());
                s.spawn("replica", async { Ok(feed.await?) });
            }
            let writer = Writer::new(&self.store, &self.dir, !self.replicas.is_empty()).await?;
            writer.run(&self.jobs.1, &synced).await
        });
        tasks.await.map_err(|error| error.into_cause())
    }
}

fn router(core: Core) -> Router {
    type Shared = State<Local<Rc<Core>>>;
    let append = |core: Shared, body| Local::new(async move { core.append(body).await });
    let read = |core: Shared, Path(number)| Local::new(async move { core.read(number).await });
    let copy =
        |core: Shared, Path(start), body| Local::new(async move { core.copy(start, body).await });
    Router::new()
        .route("/records", post(append))
        .route("/records/{number}", get(read))
        .route("/copies/{start}", put(copy))
        .with_state(Local::new(Rc::new(core)))
}

impl Core {
    async fn append(&self, body: Body) -> Result<String, Refusal> {
        let Position { number, .. } = self.write(body, MAX_RECORD, Entry::Record).await?;
        let Journal { replicas, timeout: limit, .. } = &*self.journal;
        timeout(*limit, majority_has(replicas, number)).await.map_err(|_| {
            unavailable(format_args!(
                "no majority has record {number} after {limit:?}, though it may get there: check the replicas"
            ))
        })?;
        Ok(format!("{number}\n"))
    }

    async fn copy(&self, start: String, body: Body) -> Result<String, Refusal> {
        let malformed = (StatusCode::BAD_REQUEST, "that is no position in a log\n".into());
        let start = Position::parse(&start).ok_or(malformed)?;
        let end = self.write(body, MAX_BATCH, |records| Entry::Copies { start, records }).await?;
        Ok(end.to_string())
    }

    /// Reads a body of up to `limit` bytes, and waits until it has been synced here.
    async fn write(
        &self,
        body: Body,
        limit: usize,
        entry: impl FnOnce(Bytes) -> Entry,
    ) -> Result<Position, Refusal> {
        let too_large = || {
            (
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a record has at most {limit} bytes: split it\n"),
            )
        };
        let declared = body.size_hint().exact().map(|len| len as usize);
        if declared > Some(limit) {
            return Err(too_large());
        }
        let room = self.upload_room.acquire_many(declared.unwrap_or(limit).max(1));
        let _room = room.await.map_err(unavailable)?;
        let bytes = to_bytes(body, limit).await.map_err(|error| match error.into_inner() {
            error if error.is::<http_body_util::LengthLimitError>() => too_large(),
            error => (StatusCode::BAD_REQUEST, format!("cannot read the record: {error}\n")),
        })?;
        let (answer, mut answered) = remote::oneshot();
        let stopping =
            || unavailable("the journal is stopping, and may or may not have the record");
        self.journal.jobs.0.send((entry(bytes), answer)).await.map_err(|_| stopping())?;
        answered.recv().await.ok().flatten().ok_or_else(stopping)?
    }

    async fn read(&self, number: usize) -> Result<Bytes, Refusal> {
        let store = &self.journal.store;
        let start = number.checked_sub(1).and_then(|before| store.end_of(before));
        let Some((start, end)) = start.zip(store.end_of(number)) else {
            let why = format!("there is no record {number}: the last is {}\n", store.end().number);
            return Err((StatusCode::NOT_FOUND, why));
        };
        let stored = store.read(self.service.pool(), start, end).await;
        let stored =
            stored.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")))?;
        Ok(Bytes::from(stored).slice(OVERHEAD..))
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if Some(self.journal.cores_ended.fetch_add(1, Ordering::AcqRel) + 1) == core_count() {
            self.journal.all_ended.cancel();
        }
    }
}

fn unavailable(why: impl fmt::Display) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"))
}

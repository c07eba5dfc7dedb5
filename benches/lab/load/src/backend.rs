//! The backend of the overload benchmark: a fixed number of workers behind a first-come queue.
//!
//! Work is a sleep that holds a worker, so capacity does not depend on the machine. A call is
//! abandoned as soon as its caller disconnects, and one call in [`HANGS_ONE_IN`] never answers.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use lab::overload::{DEADLINE, DONE, FAN_OUT, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::exchange::reset_on_close;

const WORKERS: usize = 30;
const WORK: Duration = Duration::from_millis(20);
const HANGS_ONE_IN: u32 = 100;

/// The requests a second that the workers can serve.
pub fn capacity() -> f64 {
    WORKERS as f64 / WORK.as_secs_f64() / FAN_OUT as f64
}

pub struct Backend {
    workers: Semaphore,
    /// Requests count their time from here.
    epoch: Instant,
    /// Only work in this period is counted.
    window: Range<Instant>,
    worked: Cell<Duration>,
    worked_late: Cell<Duration>,
}

impl Backend {
    pub fn new(epoch: Instant, window: Range<Instant>) -> Self {
        Self {
            workers: Semaphore::new(WORKERS),
            epoch,
            window,
            worked: Cell::default(),
            worked_late: Cell::default(),
        }
    }

    pub fn request(&self, due: Instant) -> Request {
        ((due - self.epoch).as_nanos() as u64).to_le_bytes()
    }

    /// The share of all work that was done after its request's deadline.
    pub fn wasted(&self) -> f64 {
        self.worked_late.get().div_duration_f64(self.worked.get())
    }

    pub async fn serve(self: Rc<Self>, listener: &TcpListener) -> io::Error {
        let mut random = fastrand::Rng::with_seed(1);
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => return error,
            };
            let hangs = random.u32(..HANGS_ONE_IN) == 0;
            tokio::task::spawn_local(Rc::clone(&self).call(stream, hangs));
        }
    }

    /// An error here means that the caller has left, which is its right.
    async fn call(self: Rc<Self>, mut stream: TcpStream, hangs: bool) -> io::Result<()> {
        reset_on_close((&stream).into())?;
        let due = self.epoch + Duration::from_nanos(stream.read_u64_le().await?);
        if !hangs {
            tokio::select! {
                biased;
                disconnected = stream.read_u8() => return disconnected.map(drop),
                () = self.work(due + DEADLINE) => stream.write_u8(DONE).await?,
            }
        }
        stream.read_u8().await.map(drop)
    }

    async fn work(&self, deadline: Instant) {
        let _worker = self.workers.acquire().await;
        let _shift = Shift { backend: self, start: Instant::now(), deadline };
        // tokio rounds a sleep up to the next millisecond, which adds half of one on average.
        sleep(WORK - Duration::from_micros(500)).await;
    }
}

/// Counts a worker's time, whether its work is finished or abandoned.
struct Shift<'a> {
    backend: &'a Backend,
    start: Instant,
    deadline: Instant,
}

impl Drop for Shift<'_> {
    fn drop(&mut self) {
        let Backend { window, worked, worked_late, .. } = self.backend;
        let (start, end) = (self.start.max(window.start), Instant::now().min(window.end));
        worked.update(|sum| sum + end.saturating_duration_since(start));
        worked_late.update(|sum| sum + end.saturating_duration_since(start.max(self.deadline)));
    }
}

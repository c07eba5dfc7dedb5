//! Requests between two pinned threads, each with a current-thread runtime.

use std::thread;

use anyhow::{Result, ensure};
use lab::calls::{self, QUEUE};
use tokio::runtime::Builder;
use tokio::sync::{mpsc, oneshot};

type Request = (usize, oneshot::Sender<usize>);

fn main() -> Result<()> {
    let (sender, receiver) = mpsc::channel(QUEUE);
    let far = thread::spawn(|| run_on(1, answer(receiver)));
    run_on(0, async move {
        for job in calls::jobs() {
            let job = job?;
            let work = async {
                let tasks = (0..job.tasks).map(|_| tokio::spawn(ask(sender.clone(), job.repeats)));
                for task in Vec::from_iter(tasks) {
                    task.await??;
                }
                Ok(())
            };
            job.measure(work).await?;
        }
        Ok(())
    })?;
    far.join().expect("it does not panic")
}

fn run_on(cpu: usize, work: impl Future<Output = Result<()>>) -> Result<()> {
    let allowed = core_affinity::get_core_ids().unwrap_or_default();
    ensure!(
        allowed.get(cpu).copied().is_some_and(core_affinity::set_for_current),
        "this needs two CPUs"
    );
    Builder::new_current_thread().enable_all().build()?.block_on(work)
}

async fn ask(sender: mpsc::Sender<Request>, repeats: usize) -> Result<()> {
    for number in 0..repeats {
        let (reply, answer) = oneshot::channel();
        sender.send((number, reply)).await?;
        ensure!(answer.await? == number, "the answer is wrong");
    }
    Ok(())
}

async fn answer(mut receiver: mpsc::Receiver<Request>) -> Result<()> {
    let mut batch = Vec::new();
    while receiver.recv_many(&mut batch, QUEUE).await > 0 {
        batch.drain(..).for_each(|(number, reply)| _ = reply.send(number));
    }
    Ok(())
}

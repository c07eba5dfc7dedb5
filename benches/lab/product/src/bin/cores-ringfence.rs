//! Requests from the tasks of one core to a task on another: a channel there, and a oneshot back.

use std::sync::Mutex;

use anyhow::{Result, ensure};
use lab::calls::{self, QUEUE};
use ringfence::remote::{self, OneshotSender, Receiver, Sender};
use ringfence::{Cores, ScopeError, core_index, scope};

type Request = (usize, OneshotSender<usize>);

fn main() -> Result<()> {
    let (sender, receiver) = remote::channel(QUEUE);
    let sender = Mutex::new(Some(sender));
    let ended = Cores::new().count(2).run(async |_| {
        if core_index() == Some(1) {
            return answer(&receiver).await;
        }
        let sender = sender.lock().unwrap().take().expect("one core asks");
        for job in calls::jobs() {
            let job = job?;
            let tasks = scope("job").fail_fast(async |s| {
                (0..job.tasks).for_each(|_| _ = s.spawn("task", ask(&sender, job.repeats)));
                Ok(())
            });
            job.measure(async { tasks.await.map_err(ScopeError::into_cause) }).await?;
        }
        Ok(())
    });
    ended.map(drop).map_err(ScopeError::into_cause)
}

async fn ask(sender: &Sender<Request>, repeats: usize) -> Result<()> {
    for number in 0..repeats {
        let (reply, mut answer) = remote::oneshot();
        ensure!(sender.send((number, reply)).await.is_ok(), "the other core has stopped");
        ensure!(answer.recv().await? == Some(number), "the answer is wrong");
    }
    Ok(())
}

async fn answer(receiver: &Receiver<Request>) -> Result<()> {
    let mut batch = Vec::new();
    while receiver.recv_all(&mut batch).await? > 0 {
        batch.drain(..).for_each(|(number, reply)| _ = reply.send(number));
    }
    Ok(())
}

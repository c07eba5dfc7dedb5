//! [`select!`](crate::select!), and what it expands to. Nothing else here is part of the API.

mod arm;
mod syntax;

pub use arm::{Arm, ArmKind, IsOwned, IsReference, Pinned, Slot, TypeOf};

use crate::context::{Core, Wait};
use crate::error::{Cancelled, Failure, Fault, Panic, Unclaimed};
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

const NAME: &str = "select";

/// Polls the arms until one has won, and then cancels and joins the others.
pub async fn run(arms: &mut [Pin<&mut dyn Pinned>], is_biased: bool) -> Result<(), Cancelled> {
    assert!(
        arms.iter().any(|arm| arm.is_enabled()),
        "every arm of a `select!` is disabled, so it would never end: check for that before it"
    );
    let core = &*Core::current();
    if !is_biased {
        arms.rotate_left((core.random() % arms.len() as u64) as usize);
    }
    let mut panics = Unclaimed(None::<Vec<Failure<Infallible>>>);
    // An arm that panics has ended, and the others are joined before its panic resumes.
    let mut poll = |arm: &mut Pin<&mut dyn Pinned>, cx: &mut Context<'_>| {
        Panic::catch(|| arm.as_mut().poll(core, cx)).unwrap_or_else(|panic| {
            let failure = core.failure(core.node(), Some(NAME), Fault::Panic(panic));
            panics.0.get_or_insert_default().push(failure);
            arm.as_mut().clear();
            Poll::Ready(Ok(()))
        })
    };

    let mut wait = None;
    let mut winner = poll_fn(move |cx| core.admit(cx)).await.map(|()| 0);
    if winner.is_ok() {
        let race = poll_fn(|cx| {
            for (index, arm) in arms.iter_mut().enumerate().filter(|(_, arm)| arm.is_enabled()) {
                core.check()?;
                if poll(arm, cx)?.is_ready() || arm.has_ended() {
                    return Poll::Ready(Ok(index));
                }
            }
            Wait::poll_cancelled(&mut wait, NAME, cx).map(Err)
        });
        winner = race.await;
    }
    drop(wait);

    // Whatever else waits beneath a cancelled caller may be part of an arm that it has lent.
    let open = arms.iter().filter(|arm| arm.has_node()).count();
    let ends_lent_arms = winner.is_err() && core.node().children().nth(open).is_some();
    for (index, arm) in arms.iter_mut().enumerate() {
        if winner == Ok(index) { arm.win() } else { arm.as_mut().lose(core, ends_lent_arms) }
    }
    let join = |cx: &mut Context<'_>| {
        let mut joined = Poll::Ready(());
        for (index, arm) in arms.iter_mut().enumerate().filter(|(_, arm)| arm.is_enabled()) {
            match poll(arm, cx) {
                Poll::Ready(Err(cancelled)) if winner == Ok(index) => winner = Err(cancelled),
                Poll::Ready(_) => {}
                Poll::Pending => joined = Poll::Pending,
            }
        }
        joined
    };
    poll_fn(join).await;

    if let Some(panics) = &mut panics.0 {
        panics.remove(0).resume();
    }
    winner.map(drop)
}

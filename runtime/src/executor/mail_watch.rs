//! Watching the inbox for a moment before a sleep, for as long as that saves CPU.
//!
//! To put a core to sleep and have another wake it costs both some microseconds. Cores that pass
//! messages back and forth often have the next one sooner than that. So a core keeps an account: a
//! sleep that it avoids is a gain, and the time that it watches is a cost. It watches only while it
//! is in credit, and only if it has had mail since it last ran out of work.

use crate::context::{Core, simulation};
use std::cell::Cell;
use std::hint::spin_loop;
use std::time::{Duration, Instant};

/// What a sleep and a wake are taken to cost.
const SLEEP: Duration = Duration::from_micros(4);

/// The longest watch. It is enough for a core that was asleep to answer.
const LONGEST: Duration = Duration::from_micros(40);

/// What each sleep after mail adds to the credit, so that the core tries again now and then.
const ALLOWANCE: Duration = Duration::from_nanos(80);

/// The credit with which it tries again, and the most that it can save up.
const TRIAL: Duration = LONGEST.saturating_mul(2);
const MOST_CREDIT: Duration = LONGEST.saturating_mul(8);

/// The time between two looks. Messages that gather meanwhile are cheaper to take together.
const PAUSE: Duration = Duration::from_micros(2);

#[derive(Default)]
pub(super) struct MailWatch {
    credit: Cell<Duration>,
    is_on: Cell<bool>,
}

impl MailWatch {
    /// For a core that has no work. It returns early if mail comes.
    #[inline]
    pub(super) fn before_sleep(&self, core: &Core) {
        let has_kernel_work =
            || core.driver().has_unstarted() || !core.tree.stops.borrow().is_empty();
        let inbox = core.inbox_receiver();
        if !inbox.has_mail()
            && !has_kernel_work()
            && inbox.take_had_mail()
            && !simulation::is_simulated()
        {
            let spent = self.watch(|| inbox.has_mail());
            core.pace.spun.update(|spun| spun + spent);
        }
    }

    /// Returns how long it watched.
    #[inline(never)]
    fn watch(&self, has_mail: impl Fn() -> bool) -> Duration {
        if !self.is_on.get() {
            self.credit.update(|credit| credit + ALLOWANCE);
            self.is_on.set(self.credit.get() >= TRIAL);
            return Duration::ZERO;
        }
        let (began, most) = (Instant::now(), LONGEST.min(self.credit.get()));
        let (mut spent, mut gain) = (Duration::ZERO, Duration::ZERO);
        while spent < most && gain.is_zero() {
            let next_look = spent + PAUSE;
            while spent < next_look {
                spin_loop();
                spent = began.elapsed();
            }
            gain = if has_mail() { SLEEP } else { Duration::ZERO };
        }
        self.credit.update(|credit| MOST_CREDIT.min((credit + gain).saturating_sub(spent)));
        self.is_on.set(!self.credit.get().is_zero());
        spent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of so many sleeps it precedes with a watch.
    fn watches(watch: &MailWatch, sleeps: u32, has_mail: bool) -> u32 {
        (0..sleeps).map(|_| u32::from(!watch.watch(|| has_mail).is_zero())).sum()
    }

    #[test]
    fn mail_that_never_comes_in_time_is_rarely_watched_for() {
        let in_a_hundred_thousand = watches(&MailWatch::default(), 100_000, false);
        assert!((90..=200).contains(&in_a_hundred_thousand), "{in_a_hundred_thousand}");
    }

    #[test]
    fn all_the_credit_that_it_can_save_is_soon_spent() {
        let watch = MailWatch { credit: MOST_CREDIT.into(), is_on: true.into() };
        assert!(watches(&watch, 500, false) <= 8);
        assert!(!watch.is_on.get());
    }
}

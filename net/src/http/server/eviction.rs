//! The connections of one core, from which idle ones are picked when others are waiting for room.

use super::link::Link;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

/// Those that were looked at longest ago come first.
#[derive(Default)]
pub(super) struct Connections(RefCell<VecDeque<Weak<Link>>>);

impl Connections {
    pub(super) fn add(&self, link: &Rc<Link>) {
        let mut links = self.0.borrow_mut();
        if links.len() == links.capacity() {
            links.retain(|link| link.strong_count() > 0);
            // So that the next sweep is as many additions away as it has steps.
            let live = links.len();
            links.reserve(live);
        }
        links.push_back(Rc::downgrade(link));
    }

    /// Tells up to `count` idle connections to close, and returns how many that was. One that has yet
    /// to bring a request is spared, since its client would not try again.
    pub(super) fn close_idle(&self, count: usize) -> usize {
        let (mut links, mut closed) = (self.0.borrow_mut(), 0);
        for _ in 0..links.len() {
            if closed == count {
                break;
            }
            let Some(link) = links.pop_front().and_then(|link| link.upgrade()) else { continue };
            if link.requests.get() > 0 && !link.closing.is_set() && link.is_idle() {
                link.closing.set();
                closed += 1;
            } else {
                links.push_back(Rc::downgrade(&link));
            }
        }
        closed
    }
}

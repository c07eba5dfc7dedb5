//! The accounts behind a pool: what it holds, what it may hold, and who waits for room.

use super::{Arena, Chunk};
use crate::util::WaitList;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::{iter, ptr};

/// One scope's share of the arena.
///
/// A share counts against its parent as `max(held, reserved)`, so what it has reserved is its own
/// whatever its siblings do. Buffers keep their share alive, and with it the reservation.
pub(crate) struct PoolAccount {
    arena: Rc<Arena>,
    /// The nearest enclosing share with a limit or a reservation.
    parent: Option<Rc<PoolAccount>>,
    limit: usize,
    reserved: usize,
    /// It has neither, and nor has any share around it, so it only counts.
    is_free: bool,
    /// Its own buffers, and what its children count for.
    held: Cell<usize>,
    /// Blocks set aside for the reservation.
    spare: RefCell<Vec<Chunk>>,
    /// Those who want one buffer wait apart from those who want several, and not behind them.
    want_one: WaitList,
    want_many: WaitList,
}

impl PoolAccount {
    /// Opens a share. The parent must [have room](Self::has_room) for `reserved`.
    pub(crate) fn open(
        arena: &Rc<Arena>,
        parent: Option<Rc<PoolAccount>>,
        limit: usize,
        reserved: usize,
    ) -> Rc<PoolAccount> {
        parent.iter().for_each(|parent| parent.add(reserved));
        Rc::new(PoolAccount {
            arena: arena.clone(),
            is_free: parent.is_none() && limit == usize::MAX && reserved == 0,
            parent,
            limit,
            reserved,
            held: Cell::new(0),
            spare: RefCell::new(iter::repeat_with(|| arena.take()).take(reserved).collect()),
            want_one: WaitList::default(),
            want_many: WaitList::default(),
        })
    }

    pub(crate) fn held(&self) -> usize {
        self.held.get()
    }

    pub(crate) fn block_size(&self) -> usize {
        self.arena.block_size()
    }

    /// Whether shares beneath this one must count against it.
    pub(crate) fn is_bounded(&self) -> bool {
        self.limit < usize::MAX || self.reserved > 0
    }

    /// The tightest limit here or above.
    pub(crate) fn ceiling(&self) -> usize {
        self.ancestry().map(|account| account.limit).min().unwrap_or(usize::MAX)
    }

    /// An empty block, not yet charged.
    pub(crate) fn take_block(&self) -> Chunk {
        let reserved = self.spare.borrow_mut().pop();
        reserved.unwrap_or_else(|| self.arena.take())
    }

    #[inline]
    pub(crate) fn has_room(&self, count: usize) -> bool {
        self.is_free || self.blocker(count).is_none()
    }

    /// Waits until there is room for `count` more.
    pub(crate) async fn room(&self, count: usize) {
        while let Some(blocker) = self.blocker(count) {
            // Room can come from the full share, or from a reservation on the way up to it.
            let path =
                self.ancestry().take_while(|account| !ptr::eq(*account, blocker)).chain([blocker]);
            let places: Vec<_> = path
                .map(|account| {
                    if count == 1 { &account.want_one } else { &account.want_many }.join()
                })
                .collect();
            poll_fn(|cx| {
                if !self.blocker(count).is_some_and(|now| ptr::eq(now, blocker)) {
                    return Poll::Ready(());
                }
                places.iter().for_each(|place| place.register(cx.waker()));
                Poll::Pending
            })
            .await;
        }
    }

    #[inline]
    pub(super) fn acquire(&self) {
        self.arena.held.set(self.arena.held.get() + 1);
        if self.is_free { self.held.update(|held| held + 1) } else { self.add(1) }
    }

    #[inline]
    pub(super) fn release(&self) {
        self.arena.held.set(self.arena.held.get() - 1);
        if self.is_free {
            return self.held.update(|held| held - 1);
        }
        self.subtract(1);
        if self.held.get() + self.spare.borrow().len() < self.reserved {
            self.spare.borrow_mut().push(self.arena.take());
        }
    }

    #[inline]
    fn ancestry(&self) -> impl Iterator<Item = &PoolAccount> {
        iter::successors(Some(self), |account| account.parent.as_deref())
    }

    /// How much of `count` more, on top of `held`, the reservation does not cover.
    #[inline]
    fn beyond_reserve(&self, held: usize, count: usize) -> usize {
        count.saturating_sub(self.reserved.saturating_sub(held))
    }

    /// The nearest share whose limit stands in the way of `count` more.
    #[inline(never)]
    fn blocker(&self, mut count: usize) -> Option<&PoolAccount> {
        self.ancestry().find(|account| {
            let full = count > account.limit - account.held.get();
            count = account.beyond_reserve(account.held.get(), count);
            full
        })
    }

    #[inline(never)]
    fn add(&self, mut count: usize) {
        for account in self.ancestry() {
            let before = account.held.replace(account.held.get() + count);
            count = account.beyond_reserve(before, count);
        }
    }

    #[inline(never)]
    fn subtract(&self, mut count: usize) {
        for account in self.ancestry() {
            account.held.set(account.held.get() - count);
            count = account.beyond_reserve(account.held.get(), count);
        }
        for account in self.ancestry() {
            account.want_one.wake_first();
            account.want_many.wake_first();
        }
    }
}

impl Drop for PoolAccount {
    fn drop(&mut self) {
        if let Some(parent) = self.parent.as_ref().filter(|_| self.reserved > 0) {
            parent.subtract(self.reserved);
        }
    }
}

//! Giving back the pages of nodes that a burst has left unused.
//!
//! A large tree is swept once in each period. A sweep empties the free list, and keeps its nodes by
//! page. The tree takes them back as it needs them, lowest page first. A page that the next sweep
//! finds with all its nodes has had no use for a whole period, and is given back.
//!
//! A sweep goes in short steps, one in each turn of the core. None is planned while the tree stands
//! still, so an idle core is not woken again and again.

use super::store::{Generation, PAGE};
use super::{NodePtr, Tree, chain};
use crate::driver::Tick;
use std::cell::{Cell, RefCell};
use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(3);

/// A tree of this many pages is left alone.
const SMALL: usize = 4;

/// One step deals with this many pages' worth of nodes.
const STEP: usize = 8;

pub(super) struct Shrinking {
    pages: RefCell<Vec<Page>>,
    /// No page before this one has nodes to take back.
    lowest: Cell<usize>,
    /// How many pages hold memory, and the most since the tree last counted as shrunk.
    resident: Cell<usize>,
    peak: Cell<usize>,
    /// When the next step is due.
    due: Cell<Option<Tick>>,
    stage: Cell<Stage>,
}

#[derive(Clone, Copy)]
enum Page {
    /// With the list of the free nodes that sweeps have collected, and its length.
    Resident(Option<NodePtr>, usize),
    GivenBack(Generation),
}

const IN_USE: Page = Page::Resident(None, 0);

#[derive(Clone, Copy)]
enum Stage {
    /// Giving back the unused pages, from this one on.
    GivingBack(usize),
    /// Collecting the free list, but no more nodes than this, since others may be refilling it.
    Collecting(usize),
}

impl Shrinking {
    /// For a store of one page.
    pub(super) fn new() -> Shrinking {
        Shrinking {
            pages: RefCell::new(vec![IN_USE]),
            lowest: Cell::new(0),
            resident: Cell::new(1),
            peak: Cell::new(1),
            due: Cell::new(None),
            stage: Cell::new(Stage::GivingBack(0)),
        }
    }
}

impl Tree {
    /// A new free list, for a tree that has none.
    #[cold]
    pub(super) fn grow(&self) -> NodePtr {
        let Shrinking { pages, lowest, resident, peak, .. } = &self.shrinking;
        let mut pages = pages.borrow_mut();
        let has_nodes = |&number: &usize| !matches!(pages[number], Page::Resident(None, _));
        let number = (lowest.get()..pages.len()).find(has_nodes).unwrap_or(pages.len());
        let first = match pages.get(number) {
            Some(&Page::Resident(first, _)) => first.expect("it has nodes"),
            Some(&Page::GivenBack(generation)) => {
                resident.update(|count| count + 1);
                chain(self.store.revive(number, generation))
            }
            None => {
                let first = chain(self.store.grow());
                resident.update(|count| count + 1);
                pages.push(IN_USE);
                first
            }
        };
        pages[number] = IN_USE;
        lowest.set(number + 1);
        peak.update(|peak| peak.max(resident.get()));
        first
    }

    pub(super) fn pages_in_use(&self) -> impl Iterator<Item = usize> {
        (0..self.store.pages()).filter(|&number| self.is_resident(number))
    }

    fn is_resident(&self, page: usize) -> bool {
        matches!(self.shrinking.pages.borrow()[page], Page::Resident(..))
    }

    /// Whether each turn must call [`shrink`](Self::shrink).
    #[inline]
    pub(crate) fn is_large(&self) -> bool {
        self.shrinking.peak.get() > SMALL
    }

    /// When the core must wake, for a deadline or to shrink the tree.
    #[inline]
    pub(crate) fn next_wake(&self) -> Option<Tick> {
        self.next_alarm().into_iter().chain(self.shrinking.due.get()).min()
    }

    /// Takes the step that is due, if any. Returns true once a sweep has left the tree at least a
    /// quarter below its peak.
    #[inline]
    pub(crate) fn shrink(&self, now: Tick) -> bool {
        match self.shrinking.due.get() {
            Some(due) => due <= now && self.step(now),
            None => {
                self.shrinking.due.set(self.free.get().map(|_| now.after(PERIOD)));
                false
            }
        }
    }

    #[cold]
    fn step(&self, now: Tick) -> bool {
        let Shrinking { pages, resident, peak, due, stage, .. } = &self.shrinking;
        match stage.get() {
            Stage::GivingBack(first) => stage.set(self.give_back_from(first)),
            Stage::Collecting(left) if left > 0 && self.free.get().is_some() => {
                self.collect(STEP * PAGE);
                stage.set(Stage::Collecting(left.saturating_sub(STEP * PAGE)));
            }
            Stage::Collecting(_) => {
                stage.set(Stage::GivingBack(0));
                let has_shrunk = 4 * resident.get() <= 3 * peak.get();
                if has_shrunk {
                    peak.set(resident.get());
                    self.shrink_tables();
                }
                let has_unused =
                    pages.borrow().iter().any(|it| matches!(it, Page::Resident(_, PAGE)));
                due.set((has_unused && self.is_large()).then(|| now.after(PERIOD)));
                return has_shrunk;
            }
        }
        false
    }

    fn give_back_from(&self, first: usize) -> Stage {
        let Shrinking { pages, resident, .. } = &self.shrinking;
        let mut pages = pages.borrow_mut();
        let unused = pages.iter_mut().enumerate().skip(first);
        let unused = unused.filter(|(_, page)| matches!(page, Page::Resident(_, PAGE)));
        let mut next = None;
        for (number, page) in unused.take(STEP) {
            *page = Page::GivenBack(self.store.give_back(number));
            resident.update(|count| count - 1);
            next = Some(number + 1);
        }
        next.map_or(Stage::Collecting(resident.get() * PAGE), Stage::GivingBack)
    }

    /// Moves nodes from the free list to the lists of their pages.
    fn collect(&self, most: usize) {
        let mut pages = self.shrinking.pages.borrow_mut();
        for _ in 0..most {
            let Some(node) = self.free.get() else { return };
            let number = node.id().slot() as usize / PAGE;
            let Page::Resident(first, count) = &mut pages[number] else {
                unreachable!("a page that was given back has no node in the free list")
            };
            self.free.set(node.next.replace(first.replace(node)));
            *count += 1;
            self.shrinking.lowest.update(|lowest| lowest.min(number));
        }
    }

    fn shrink_tables(&self) {
        self.alarms.borrow_mut().keep_only(|slot| self.is_resident(slot as usize / PAGE));
        self.stops.borrow_mut().shrink_to(PAGE);
        self.deferred.borrow_mut().shrink_to(PAGE);
        self.set_aside.borrow_mut().shrink_to(PAGE);
        self.foreign.borrow_mut().shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Runtime;
    use crate::context::Core;
    use crate::tree::Kind;

    /// Runs `test` on a tree whose turns are all the test's own.
    fn on_a_tree(test: impl FnOnce(&Tree)) {
        Runtime::new().unwrap().block_on(async { test(&Core::current().tree) });
    }

    fn add(tree: &Tree, count: usize) -> Vec<NodePtr> {
        (0..count).map(|_| tree.insert(tree.root, Kind::Wait, "wait")).collect()
    }

    /// Gives it turns until it asks for no more, and counts the sweeps that it reported.
    fn idle(tree: &Tree) -> usize {
        let (mut now, mut shrunk) = (Tick::default(), 0);
        for _ in 0..1000 {
            shrunk += usize::from(tree.is_large() && tree.shrink(now));
            let Some(due) = tree.shrinking.due.get() else { return shrunk };
            now = now.max(due);
        }
        panic!("an idle core is woken without end");
    }

    #[test]
    fn unused_pages_go_back_and_what_lives_keeps_its_name_and_its_deadline() {
        on_a_tree(|tree| {
            let mut nodes = add(tree, 40 * PAGE);
            let at = tree.clock.now().after(Duration::from_secs(3600));
            nodes.iter().for_each(|&node| tree.set_deadline(node, at));
            assert_eq!(idle(tree), 0);

            let kept = nodes.swap_remove(20 * PAGE);
            let stale: Vec<_> = nodes.iter().map(|node| node.id()).collect();
            nodes.into_iter().for_each(|node| tree.remove(node));
            assert_eq!((idle(tree), tree.pages_in_use().count()), (1, 2));
            assert_eq!(tree.nodes().collect::<Vec<_>>(), [tree.root, kept]);
            tree.fire_deadlines(at);
            assert!(kept.result().is_some());

            let again = add(tree, 40 * PAGE - 1);
            assert_eq!(tree.store.pages(), 41);
            assert!(stale.into_iter().all(|id| tree.resolve(id).is_none()));
            again.into_iter().chain([kept]).for_each(|node| tree.remove(node));
        });
    }

    #[test]
    fn no_node_is_lost_or_used_twice_while_sweeps_and_bursts_overlap() {
        on_a_tree(|tree| {
            let (mut random, mut now) = (fastrand::Rng::with_seed(1), Tick::default());
            let (mut live, mut most, mut shrunk) = (Vec::new(), 0, 0);
            for _ in 0..1500 {
                match random.u8(..16) {
                    0 => live.extend(add(tree, random.usize(..30 * PAGE))),
                    1 | 2 => {
                        live.drain(random.usize(..=live.len())..).for_each(|it| tree.remove(it))
                    }
                    _ => shrunk += usize::from(tree.is_large() && tree.shrink(now)),
                }
                (most, now) = (most.max(live.len()), now.after(PERIOD));
            }
            assert!(shrunk > 3 && live.iter().all(|&node| tree.resolve(node.id()) == Some(node)));
            assert_eq!(tree.nodes().count(), live.len() + 1);
            assert_eq!(tree.store.pages(), (most + 2).div_ceil(PAGE));
            live.into_iter().for_each(|node| tree.remove(node));
        });
    }
}

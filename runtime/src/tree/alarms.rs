//! The alarms behind every deadline on a core.
//!
//! Most deadlines never fire, so clearing one does nothing here. Each slot of the tree has at most
//! one alarm, set no later than the deadline of whichever node is in that slot. When it rings, the
//! tree looks at the slot again. A deadline that is later than its slot's alarm, as the next
//! timeout of a busy connection is, costs one comparison.

use crate::driver::Tick;

const UNSET: u32 = u32::MAX;

/// A binary min-heap of `(time, slot)` that knows where each slot is.
#[derive(Default)]
pub(crate) struct Alarms {
    heap: Vec<(Tick, u32)>,
    positions: Vec<u32>,
}

impl Alarms {
    #[inline]
    pub(crate) fn first(&self) -> Option<(Tick, u32)> {
        self.heap.first().copied()
    }

    /// Makes sure that the slot's alarm rings at `at` or earlier.
    #[inline]
    pub(crate) fn ring_by(&mut self, slot: u32, at: Tick) {
        let position = self.positions.get(slot as usize).copied().unwrap_or(UNSET) as usize;
        match self.heap.get(position) {
            Some(&(set, _)) if set <= at => {}
            Some(_) => self.sift_up(position, (at, slot)),
            None => self.push((at, slot)),
        }
    }

    pub(crate) fn pop(&mut self) {
        let (_, slot) = self.heap.swap_remove(0);
        self.positions[slot as usize] = UNSET;
        if let Some(moved) = self.first() {
            self.sift_down(moved);
        }
    }

    /// Drops the alarms of the other slots, and the room that they took.
    pub(crate) fn keep_only(&mut self, is_kept: impl Fn(u32) -> bool) {
        let all = std::mem::take(self).heap;
        all.into_iter().filter(|&(_, slot)| is_kept(slot)).for_each(|alarm| self.push(alarm));
    }

    fn push(&mut self, alarm: (Tick, u32)) {
        self.positions.resize(self.positions.len().max(alarm.1 as usize + 1), UNSET);
        self.heap.push(alarm);
        self.sift_up(self.heap.len() - 1, alarm);
    }

    fn sift_up(&mut self, mut position: usize, alarm: (Tick, u32)) {
        while position > 0 && alarm < self.heap[(position - 1) / 2] {
            self.put(position, self.heap[(position - 1) / 2]);
            position = (position - 1) / 2;
        }
        self.put(position, alarm);
    }

    fn sift_down(&mut self, alarm: (Tick, u32)) {
        let mut position = 0;
        loop {
            let children = 2 * position + 1..self.heap.len().min(2 * position + 3);
            match children.min_by_key(|&child| self.heap[child]) {
                Some(child) if self.heap[child] < alarm => {
                    self.put(position, self.heap[child]);
                    position = child;
                }
                _ => return self.put(position, alarm),
            }
        }
    }

    fn put(&mut self, position: usize, alarm: (Tick, u32)) {
        self.heap[position] = alarm;
        self.positions[alarm.1 as usize] = position as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;
    use std::time::Duration;

    #[test]
    fn rings_each_slot_once_at_its_earliest_time() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut alarms, mut model) = (Alarms::default(), HashMap::new());
        for _ in 0..20_000 {
            if random.u8(..3) > 0 {
                let (slot, at) = (
                    random.u32(..100),
                    Tick::default().after(Duration::from_nanos(random.u64(..500))),
                );
                alarms.ring_by(slot, at);
                model.entry(slot).and_modify(|set: &mut Tick| *set = at.min(*set)).or_insert(at);
            } else if let Some((_, slot)) = alarms.first() {
                alarms.pop();
                model.remove(&slot);
            }
            assert_eq!(alarms.first(), model.iter().map(|(&slot, &at)| (at, slot)).min());
        }
    }
}

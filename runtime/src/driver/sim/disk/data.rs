//! The bytes of one file: what a read sees, what is on the disk, and the changes in between.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

/// What a disk writes whole or not at all.
pub(super) const SECTOR: u64 = 512;

/// Past this many changes, the oldest reach the disk without a sync.
const MOST_UNSYNCED: usize = 1 << 16;

type Sector = Arc<[u8; SECTOR as usize]>;

const ZEROS: [u8; SECTOR as usize] = [0; _];

enum Change {
    /// All that a sector holds after a write. `None` is a hole.
    Sector(u64, Option<Sector>),
    Len(u64),
}

#[derive(Clone, Default)]
struct Image {
    len: u64,
    sectors: BTreeMap<u64, Sector>,
}

impl Image {
    fn apply(&mut self, change: &Change) {
        match *change {
            Change::Sector(index, Some(ref sector)) => {
                self.sectors.insert(index, sector.clone());
            }
            Change::Sector(index, None) => _ = self.sectors.remove(&index),
            Change::Len(len) if len < self.len => self.cut(len),
            Change::Len(len) => self.len = len,
        }
    }

    fn sector(&self, index: u64) -> &[u8; SECTOR as usize] {
        self.sectors.get(&index).map_or(&ZEROS, |sector| sector)
    }

    fn cut(&mut self, len: u64) {
        self.len = len;
        self.sectors.split_off(&len.div_ceil(SECTOR));
        if let Some(last) = self.sectors.get_mut(&(len / SECTOR)) {
            Arc::make_mut(last)[(len % SECTOR) as usize..].fill(0);
        }
    }
}

/// Each change has a number, so that a sync covers only what came before it began.
#[derive(Default)]
pub(super) struct Data {
    cached: Image,
    durable: Image,
    unsynced: VecDeque<(u64, Change)>,
    /// The sectors that the disk has wrong because a sync failed.
    missed: BTreeSet<u64>,
}

/// What a power cut has cost a file.
pub(super) struct Losses {
    pub(super) of_unsynced_writes: bool,
    /// Where the first sector begins that a failed sync missed, and that was not written again.
    pub(super) first_missed: Option<u64>,
}

/// The sectors that a range of bytes touches, each with the part of it that is touched.
fn pieces(range: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
    let Range { start, end } = range;
    let indices = start / SECTOR..if start < end { end.div_ceil(SECTOR) } else { 0 };
    indices.map(move |index| (index, part_of(index, start..end)))
}

fn part_of(index: u64, range: Range<u64>) -> Range<usize> {
    let within = |at: u64| at.saturating_sub(index * SECTOR).min(SECTOR) as usize;
    within(range.start)..within(range.end)
}

impl Data {
    pub(super) fn len(&self) -> u64 {
        self.cached.len
    }

    /// How many sectors it takes up.
    pub(super) fn size(&self) -> u64 {
        self.cached.sectors.len() as u64
    }

    fn change(&mut self, number: u64, change: Change) {
        self.cached.apply(&change);
        self.unsynced.push_back((number, change));
        if self.unsynced.len() > MOST_UNSYNCED {
            self.unsynced.pop_front().inspect(|(_, oldest)| self.store(oldest));
        }
    }

    /// Puts a change on the disk.
    fn store(&mut self, change: &Change) {
        match *change {
            Change::Sector(index, _) => _ = self.missed.remove(&index),
            Change::Len(len) if len < self.durable.len => {
                self.missed.split_off(&len.div_ceil(SECTOR));
            }
            Change::Len(_) => {}
        }
        self.durable.apply(change);
    }

    fn sector(&self, index: u64) -> &[u8; SECTOR as usize] {
        self.cached.sector(index)
    }

    /// Up to `len` bytes from `offset`, in parts.
    pub(super) fn read(&self, offset: u64, len: usize) -> impl Iterator<Item = &[u8]> {
        let range = offset..self.len().min(offset + len as u64);
        pieces(range).map(|(index, part)| &self.sector(index)[part])
    }

    /// Writes as much as fits in `room` further sectors, and returns how many bytes that was.
    pub(super) fn write(&mut self, number: u64, offset: u64, bytes: &[u8], room: u64) -> usize {
        let (most, mut done) = (self.size() + room, 0);
        for (index, part) in pieces(offset..offset + bytes.len() as u64) {
            if self.size() == most && !self.cached.sectors.contains_key(&index) {
                break;
            }
            let (mut sector, count) = (*self.sector(index), part.len());
            sector[part].copy_from_slice(&bytes[done..][..count]);
            self.change(number, Change::Sector(index, Some(sector.into())));
            done += count;
        }
        if done > 0 && offset + done as u64 > self.len() {
            self.set_len(number, offset + done as u64);
        }
        done
    }

    pub(super) fn set_len(&mut self, number: u64, len: u64) {
        self.change(number, Change::Len(len));
    }

    /// Fills the holes in a range. Returns false, and does nothing, if `room` sectors are too few.
    pub(super) fn allocate(&mut self, number: u64, range: Range<u64>, room: u64) -> bool {
        let indices = range.start / SECTOR..range.end.div_ceil(SECTOR);
        let present = self.cached.sectors.range(indices.clone()).count() as u64;
        if indices.end - indices.start - present > room {
            return false;
        }
        let zeros = Sector::new(ZEROS);
        for index in indices {
            if !self.cached.sectors.contains_key(&index) {
                self.change(number, Change::Sector(index, Some(zeros.clone())));
            }
        }
        true
    }

    pub(super) fn punch_hole(&mut self, number: u64, range: Range<u64>) {
        let touched = self.cached.sectors.range(range.start / SECTOR..range.end.div_ceil(SECTOR));
        for index in Vec::from_iter(touched.map(|(&index, _)| index)) {
            let (mut sector, part) = (*self.sector(index), part_of(index, range.clone()));
            let is_partial = part.len() < sector.len();
            sector[part].fill(0);
            self.change(number, Change::Sector(index, is_partial.then(|| sector.into())));
        }
    }

    /// Puts the changes up to number `last` on the disk, but for the sectors at which `fails` says
    /// yes. As on Linux, reads still see those, and no later sync writes them.
    pub(super) fn sync(&mut self, last: u64, mut fails: impl FnMut() -> bool) {
        while let Some((_, change)) = self.unsynced.pop_front_if(|(number, _)| *number <= last) {
            match change {
                Change::Sector(index, wanted) if fails() => {
                    if wanted.as_deref().unwrap_or(&ZEROS) == self.durable.sector(index) {
                        self.missed.remove(&index);
                    } else {
                        self.missed.insert(index);
                    }
                }
                change => self.store(&change),
            }
        }
    }

    /// Frees what reads would see. The rest stays, since a power cut can bring the file back.
    pub(super) fn evict(&mut self) {
        self.cached = Image::default();
    }

    pub(super) fn cut_power(&mut self, random: &mut fastrand::Rng) -> Losses {
        let (mut survives, mut has_lost) = (survivors(self.unsynced.len(), random), false);
        for (_, mut change) in mem::take(&mut self.unsynced) {
            if !survives() {
                has_lost = true;
                continue;
            }
            if let Change::Len(len) = &mut change
                && *len > self.durable.len
                && random.u32(..4) == 0
            {
                (*len, has_lost) = (random.u64(self.durable.len..*len), true);
            }
            self.store(&change);
        }
        self.durable.cut(self.durable.len);
        self.cached = self.durable.clone();
        let first_missed = mem::take(&mut self.missed).first().map(|index| index * SECTOR);
        Losses { of_unsynced_writes: has_lost, first_missed }
    }
}

/// Says for each of `count` changes whether it had reached the disk: none had, or all, or the first
/// few, or any.
pub(super) fn survivors(count: usize, random: &mut fastrand::Rng) -> impl FnMut() -> bool + use<> {
    let (mut first, mut coin) = match random.u32(..4) {
        0 => (0, None),
        1 => (count, None),
        2 => (random.usize(..=count), None),
        _ => (0, Some(random.fork())),
    };
    move || {
        let is_early = first > 0;
        first -= usize::from(is_early);
        is_early || coin.as_mut().is_some_and(fastrand::Rng::bool)
    }
}

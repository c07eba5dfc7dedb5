//! The settings of a host's disk.

use super::{checked_chance, checked_latency};
use crate::driver::sim::DiskConditions;
use std::ops::RangeInclusive;
use std::time::Duration;

/// How a host's disk behaves, for [`Host::set_disk`](super::Host::set_disk).
///
/// ```
/// use ringfence::{fs, sim};
///
/// sim::run(0..10, async || {
///     sim::this_host().set_disk(sim::Disk::new().capacity(4096));
///     let error = fs::write("/large", vec![0; 5000]).await.unwrap_err();
///     assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
/// });
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Disk(pub(super) DiskConditions);

impl Disk {
    /// The disk that every host starts with. It holds 1 GiB, and never fails.
    pub fn new() -> Disk {
        Disk::default()
    }

    /// How many bytes its files may take together, counted in sectors of 512. What is there already
    /// stays, and can be overwritten.
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.0.capacity = bytes;
        self
    }

    /// How long each call takes. The seed picks from the range, which is 0 to 100 µs by default.
    ///
    /// # Panics
    /// If the range is empty.
    #[track_caller]
    pub fn latency(mut self, range: RangeInclusive<Duration>) -> Self {
        self.0.latency = checked_latency(range);
        self
    }

    /// How much longer a sync takes: 0.1 to 4 ms by default.
    ///
    /// # Panics
    /// If the range is empty.
    #[track_caller]
    pub fn sync_latency(mut self, range: RangeInclusive<Duration>) -> Self {
        self.0.sync_latency = checked_latency(range);
        self
    }

    /// The chance that a write fails with `EIO`. A first part of it may be in the file.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[track_caller]
    pub fn write_errors(mut self, chance: f64) -> Self {
        self.0.write_errors = checked_chance(chance);
        self
    }

    /// The chance that a sync fails with `EIO`. As on Linux, reads still see what it did not store,
    /// and a later sync succeeds without storing it. So that is lost at the next power cut, unless it
    /// is written again.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[track_caller]
    pub fn sync_errors(mut self, chance: f64) -> Self {
        self.0.sync_errors = checked_chance(chance);
        self
    }
}

//! The faults that a seed chooses. Each begins and ends at set times, and can be left out alone.

use super::agenda::{Event, between};
use super::{ClockSkew, HostId, Passage, TEST_HOST, World};
use std::rc::Rc;
use std::time::Duration;

/// The most faults that a seed chooses, for each host.
const MOST_FOR_EACH_HOST: usize = 4;

/// A kind of fault that a seed can choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FaultKind {
    /// The hosts are split in two, and nothing passes between the sides.
    Partition,
    /// Nothing passes from one host to another, though the other direction works.
    Cut,
    /// What one host sends to another is held, and arrives when the fault ends.
    Hold,
    /// A link has up to 500 ms more latency, and as little as 10 kB a second.
    SlowLink,
    /// A link loses up to half of its datagrams, repeats as many, and reorders them.
    LossyLink,
    /// All of a host's connections are reset.
    Reset,
    /// A host loses power, and starts again.
    Crash,
    /// A host's program is killed, and starts again.
    Kill,
    /// A host's program stands still.
    Pause,
    /// A host's date is off by up to 30 s, and its clock runs up to 5% fast or slow.
    Skew,
    /// A host's disk has no room left.
    FullDisk,
    /// Each call to a host's disk takes up to 500 ms more.
    SlowDisk,
    /// Up to half of the writes and syncs of a host's disk fail.
    FailingDisk,
}

impl FaultKind {
    pub(crate) const ALL: &[FaultKind] = {
        use FaultKind::*;
        &[
            Partition,
            Cut,
            Hold,
            SlowLink,
            LossyLink,
            Reset,
            Crash,
            Kill,
            Pause,
            Skew,
            FullDisk,
            SlowDisk,
            FailingDisk,
        ]
    };
}

#[derive(Clone)]
pub(super) enum Fault {
    /// These hosts are apart from all others.
    Partition(Vec<HostId>),
    Block {
        from: HostId,
        to: HostId,
        passage: Passage,
    },
    SlowLink {
        ends: [HostId; 2],
        latency: Duration,
        bandwidth: u64,
    },
    LossyLink {
        ends: [HostId; 2],
        chance: f64,
    },
    Reset(HostId),
    Crash(HostId),
    Kill(HostId),
    Pause(HostId),
    Skew(HostId, ClockSkew),
    FullDisk(HostId),
    SlowDisk(HostId, Duration),
    FailingDisk(HostId, f64),
}

/// A time of up to `most`. Each order of magnitude down to a thousandth of that is as likely.
fn up_to(random: &mut fastrand::Rng, most: Duration) -> Duration {
    let most = most / (1 << random.u32(..10));
    between(random, (most / 2, most))
}

impl Fault {
    /// A fault of one of `hosts`. A link's other end may be the test's host.
    fn choose(kind: FaultKind, hosts: &[HostId], random: &mut fastrand::Rng) -> Fault {
        let host = hosts[random.usize(..hosts.len())];
        let mut others = Vec::from_iter(hosts.iter().copied().filter(|&other| other != host));
        others.push(TEST_HOST);
        random.shuffle(&mut others);
        let mut ends = [host, others[0]];
        random.shuffle(&mut ends);
        let [from, to] = ends;
        match kind {
            FaultKind::Partition => {
                others.truncate(random.usize(..others.len()));
                others.push(host);
                others.sort();
                Fault::Partition(others)
            }
            FaultKind::Cut => Fault::Block { from, to, passage: Passage::Cut },
            FaultKind::Hold => Fault::Block { from, to, passage: Passage::Held },
            FaultKind::SlowLink => Fault::SlowLink {
                ends,
                latency: up_to(random, Duration::from_millis(500)),
                bandwidth: 10_000 << random.u32(..12),
            },
            FaultKind::LossyLink => Fault::LossyLink { ends, chance: random.f64() / 2.0 },
            FaultKind::FullDisk => Fault::FullDisk(host),
            FaultKind::SlowDisk => Fault::SlowDisk(host, up_to(random, Duration::from_millis(500))),
            FaultKind::FailingDisk => Fault::FailingDisk(host, random.f64() / 2.0),
            FaultKind::Reset => Fault::Reset(host),
            FaultKind::Crash => Fault::Crash(host),
            FaultKind::Kill => Fault::Kill(host),
            FaultKind::Pause => Fault::Pause(host),
            FaultKind::Skew => {
                let offset = up_to(random, Duration::from_secs(30)).as_nanos() as i64;
                let offset = if random.bool() { offset } else { -offset };
                Fault::Skew(host, ClockSkew { offset, drift: random.i32(-50_000..=50_000) })
            }
        }
    }

    fn describe(&self, world: &World) -> String {
        let name = |host: &HostId| world.name(*host);
        match self {
            Fault::Partition(side) => {
                format!(
                    "partition of {} from the rest",
                    Vec::from_iter(side.iter().map(name)).join(", ")
                )
            }
            Fault::Block { from, to, passage: Passage::Held } => {
                format!("hold from {} to {}", name(from), name(to))
            }
            Fault::Block { from, to, .. } => format!("cut from {} to {}", name(from), name(to)),
            Fault::SlowLink { ends: [a, b], latency, bandwidth } => {
                let (a, b) = (name(a), name(b));
                format!("slow link between {a} and {b}: {latency:.1?} more, {bandwidth} bytes/s")
            }
            Fault::LossyLink { ends: [a, b], chance } => {
                format!("lossy link between {} and {}: {:.0}%", name(a), name(b), chance * 100.0)
            }
            Fault::FullDisk(host) => format!("full disk of {}", name(host)),
            Fault::SlowDisk(host, more) => format!("slow disk of {}: {more:.1?} more", name(host)),
            Fault::FailingDisk(host, chance) => {
                format!("failing disk of {}: {:.0}%", name(host), chance * 100.0)
            }
            Fault::Reset(host) => format!("reset of the connections of {}", name(host)),
            Fault::Crash(host) => format!("crash of {}", name(host)),
            Fault::Kill(host) => format!("kill of {}", name(host)),
            Fault::Pause(host) => format!("pause of {}", name(host)),
            Fault::Skew(host, skew) => format!("clock of {} {skew}", name(host)),
        }
    }
}

impl World {
    /// Lets the seed choose faults that all begin and end within `span`. Neither list is empty.
    pub(crate) fn choose_faults(
        &self,
        kinds: &[FaultKind],
        hosts: &[HostId],
        most: Option<usize>,
        span: Duration,
    ) {
        let (faults, random) = &mut *self.faults.borrow_mut();
        // Some bugs need several faults of one kind, which an even mix would seldom give.
        let mut kinds = kinds.to_vec();
        random.shuffle(&mut kinds);
        kinds.truncate(random.usize(1..=kinds.len()));
        let count = random.usize(1..=most.unwrap_or(MOST_FOR_EACH_HOST * hosts.len()));
        let mut waits = Vec::from_iter((0..count).map(|_| between(random, (Duration::ZERO, span))));
        waits.sort();
        for wait in waits {
            let fault = Fault::choose(kinds[random.usize(..kinds.len())], hosts, random);
            let lasts = up_to(random, span).min(span - wait).max(Duration::from_nanos(1));
            let begin = self.now.get().after(wait);
            if self.session.admits_fault(begin, lasts, fault.describe(self)) {
                let agenda = &mut self.network.borrow_mut().agenda;
                agenda.add_unshuffled(begin, Event::Begin(faults.len() as u32));
                agenda.add_unshuffled(begin.after(lasts), Event::End(faults.len() as u32));
                faults.push(fault);
            }
        }
    }

    pub(super) fn is_in_force(&self, is_wanted: impl Fn(&Fault) -> bool) -> bool {
        self.network.borrow().links.faults.values().any(is_wanted)
    }

    pub(super) fn begin_fault(self: &Rc<Self>, index: u32) {
        let fault = self.faults.borrow().0[index as usize].clone();
        // Its end would start a host that the test has stopped, or whose program is over.
        if let Fault::Crash(host) | Fault::Kill(host) = fault
            && !(self.is_meant_to_run(host) || self.is_kept_down(host))
        {
            return;
        }
        self.note(TEST_HOST, &format!("fault begins: {}", fault.describe(self)));
        self.network.borrow_mut().links.faults.insert(index, fault.clone());
        match fault {
            Fault::Reset(host) => self.network.borrow_mut().reset_all_of(host),
            Fault::Crash(host) => self.crash(host),
            Fault::Kill(host) => self.kill(host, "is killed"),
            Fault::Pause(host) => self.apply_pause(host),
            Fault::Skew(host, skew) => self.set_skew(host, skew),
            // The others act by being in force.
            _ => {}
        }
    }

    pub(super) fn end_fault(self: &Rc<Self>, index: u32) {
        let ended = self.network.borrow_mut().change_links(|links| links.faults.remove(&index));
        let Some(fault) = ended.filter(|fault| !matches!(fault, Fault::Reset(_))) else { return };
        self.note(TEST_HOST, &format!("fault ends: {}", fault.describe(self)));
        match fault {
            Fault::Crash(host) | Fault::Kill(host) if !self.is_kept_down(host) => self.start(host),
            Fault::Pause(host) => self.apply_pause(host),
            Fault::Skew(host, _) => self.set_skew(host, ClockSkew::default()),
            _ => {}
        }
    }

    pub(super) fn is_kept_down(&self, id: HostId) -> bool {
        self.is_in_force(|it| matches!(*it, Fault::Crash(host) | Fault::Kill(host) if host == id))
    }
}

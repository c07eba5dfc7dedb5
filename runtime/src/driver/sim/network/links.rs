//! Which host has which name and address, and what lies between two hosts.

use crate::driver::Tick;
use crate::driver::sim::faults::Fault;
use crate::driver::sim::{DiskConditions, HostId, TEST_HOST, World};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

/// Hosts that name no address are numbered from these.
const FIRST_V4: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
const FIRST_V6: Ipv6Addr = Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 1);

/// What a lossy link adds to the most latency, so that datagrams overtake each other.
const LOSSY_JITTER: Duration = Duration::from_millis(5);

/// How one direction of a link behaves.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Conditions {
    /// The least and the most time that a segment travels.
    pub(crate) latency: (Duration, Duration),
    /// In bytes a second.
    pub(crate) bandwidth: Option<u64>,
    /// The chance that a write resets its connection.
    pub(crate) resets: f64,
    /// The chances that a datagram is lost, and that it comes twice.
    pub(crate) loss: f64,
    pub(crate) duplicates: f64,
    /// The bytes that one direction of a new connection holds, unless the seed is to decide.
    pub(crate) capacity: Option<usize>,
}

/// Whether packets get through. TCP sends a lost segment again, so to it the last two are alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Passage {
    #[default]
    Open,
    Held,
    Cut,
}

#[derive(Default)]
struct Link {
    passage: Passage,
    /// `None` for those of the whole network.
    conditions: Option<Conditions>,
    /// When it will have sent all that it has been given, if its bandwidth is limited.
    busy_until: Tick,
}

struct Node {
    name: String,
    /// Those that its name stands for.
    listed: usize,
    /// It has at least one of each family.
    addresses: Vec<IpAddr>,
    is_powered: bool,
}

#[derive(Default)]
pub(in crate::driver::sim) struct Links {
    nodes: Vec<Node>,
    owners: BTreeMap<IpAddr, HostId>,
    conditions: Conditions,
    links: BTreeMap<(HostId, HostId), Link>,
    /// The faults of the seed's choice that are in force.
    pub(in crate::driver::sim) faults: BTreeMap<u32, Fault>,
}

impl Links {
    pub(in crate::driver::sim) fn add_host(
        &mut self,
        name: &str,
        named: &[IpAddr],
    ) -> Result<HostId, String> {
        if self.named(name).is_some() || name.eq_ignore_ascii_case("localhost") {
            return Err(format!("the name `{name}` is taken: give each host its own"));
        }
        if let Some(ip) = named.iter().find(|ip| self.owners.contains_key(ip)) {
            return Err(format!("the address {ip} is taken: give each host its own"));
        }
        let (host, mut addresses) = (HostId::at(self.nodes.len()), named.to_vec());
        let is_free = |ip: &IpAddr| !self.owners.contains_key(ip);
        let numbers = host.index() as u32..;
        let v4 = numbers.clone().map(|n| Ipv4Addr::from_bits(FIRST_V4.to_bits() + n).into());
        let v6 = numbers.map(|n| Ipv6Addr::from_bits(FIRST_V6.to_bits() + u128::from(n)).into());
        for spare in [{ v4 }.find(is_free), { v6 }.find(is_free)].into_iter().flatten() {
            if !named.iter().any(|ip| ip.is_ipv6() == spare.is_ipv6()) {
                addresses.push(spare);
            }
        }
        self.owners.extend(addresses.iter().map(|&ip| (ip, host)));
        let listed = named.len().max(1);
        self.nodes.push(Node { name: name.to_owned(), listed, addresses, is_powered: true });
        Ok(host)
    }

    fn named(&self, name: &str) -> Option<&Node> {
        let name = name.strip_suffix('.').unwrap_or(name);
        self.nodes.iter().find(|node| node.name.eq_ignore_ascii_case(name))
    }

    /// The host that `ip` leads to from `from`. The test's has every address that no other has.
    pub(super) fn owner(&self, from: HostId, ip: IpAddr) -> HostId {
        match ip.to_canonical() {
            ip if ip.is_loopback() || ip.is_unspecified() => from,
            ip => self.owners.get(&ip).copied().unwrap_or(TEST_HOST),
        }
    }

    /// The address from which `host` sends to `to`.
    pub(super) fn source(&self, host: HostId, to: IpAddr) -> IpAddr {
        let is_alike = |ip: &&IpAddr| ip.is_ipv6() == to.to_canonical().is_ipv6();
        match self.nodes[host.index()].addresses.iter().find(is_alike) {
            Some(&own) if self.owner(host, to) != host => own,
            _ => to,
        }
    }

    pub(in crate::driver::sim) fn is_powered(&self, host: HostId) -> bool {
        self.nodes[host.index()].is_powered
    }

    pub(in crate::driver::sim) fn set_powered(&mut self, host: HostId, is_powered: bool) {
        self.nodes[host.index()].is_powered = is_powered;
    }

    pub(super) fn passage(&self, from: HostId, to: HostId) -> Passage {
        let imposed = self.faults.values().map(|fault| match fault {
            Fault::Partition(side) if side.contains(&from) != side.contains(&to) => Passage::Cut,
            &Fault::Block { from: a, to: b, passage } if (a, b) == (from, to) => passage,
            _ => Passage::Open,
        });
        let set = self.links.get(&(from, to)).map(|link| link.passage);
        imposed.chain(set).max().unwrap_or_default()
    }

    /// Whether a packet gets from one host to the other, and an answer back.
    pub(super) fn answers(&self, from: HostId, to: HostId) -> bool {
        self.is_powered(to)
            && self.passage(from, to) == Passage::Open
            && self.passage(to, from) == Passage::Open
    }

    pub(super) fn conditions(&self, from: HostId, to: HostId) -> Conditions {
        // A test without hosts has only its own loopback to set conditions on.
        let usual =
            if from == to && to != TEST_HOST { Conditions::default() } else { self.conditions };
        let mut now = self.links.get(&(from, to)).and_then(|link| link.conditions).unwrap_or(usual);
        for fault in self.faults.values() {
            let is_this = |ends| ends == [from, to] || ends == [to, from];
            match *fault {
                Fault::SlowLink { ends, latency, bandwidth } if is_this(ends) => {
                    now.latency.1 = now.latency.1.saturating_add(latency);
                    now.bandwidth = Some(now.bandwidth.map_or(bandwidth, |set| set.min(bandwidth)));
                }
                Fault::LossyLink { ends, chance } if is_this(ends) => {
                    now.latency.1 = now.latency.1.saturating_add(LOSSY_JITTER);
                    (now.loss, now.duplicates) = (now.loss.max(chance), now.duplicates.max(chance));
                }
                _ => {}
            }
        }
        now
    }

    /// The conditions that were `set` for a host's disk, with the faults that are in force.
    pub(in crate::driver::sim) fn disk_conditions(
        &self,
        host: HostId,
        mut set: DiskConditions,
    ) -> DiskConditions {
        for fault in self.faults.values() {
            match *fault {
                Fault::FullDisk(its) if its == host => set.capacity = 0,
                Fault::SlowDisk(its, more) if its == host => {
                    set.latency.1 = set.latency.1.saturating_add(more);
                }
                Fault::FailingDisk(its, chance) if its == host => {
                    set.write_errors = set.write_errors.max(chance);
                    set.sync_errors = set.sync_errors.max(chance);
                }
                _ => {}
            }
        }
        set
    }

    /// How long `len` bytes take to be sent at `bandwidth`, behind all that the link was given before.
    pub(super) fn queue(
        &mut self,
        ends: (HostId, HostId),
        len: usize,
        bandwidth: u64,
        now: Tick,
    ) -> Duration {
        let busy_until = &mut self.links.entry(ends).or_default().busy_until;
        let nanos = (len as u128 * 1_000_000_000).div_ceil(bandwidth.into());
        *busy_until = now.max(*busy_until).after(Duration::from_nanos_u128(nanos));
        busy_until.since(now)
    }
}

impl World {
    pub(crate) fn address(&self, host: HostId) -> IpAddr {
        self.network.borrow().links.nodes[host.index()].addresses[0]
    }

    /// The addresses that a name stands for.
    pub(crate) fn look_up(&self, name: &str) -> Vec<IpAddr> {
        match self.network.borrow().links.named(name) {
            Some(node) => node.addresses[..node.listed].to_vec(),
            None if name.eq_ignore_ascii_case("localhost") => vec![Ipv4Addr::LOCALHOST.into()],
            None => Vec::new(),
        }
    }

    /// Sets the conditions of one direction of a link, or else of all that have none of their own.
    pub(crate) fn set_conditions(&self, ends: Option<(HostId, HostId)>, conditions: Conditions) {
        let links = &mut self.network.borrow_mut().links;
        match ends {
            Some(ends) => links.links.entry(ends).or_default().conditions = Some(conditions),
            None => links.conditions = conditions,
        }
    }

    pub(crate) fn set_passage(&self, from: HostId, to: HostId, passage: Passage) {
        let state = format!("{passage:?}").to_lowercase();
        self.note(from, &format!("has its link to {} {state}", self.name(to)));
        let set = |links: &mut Links| links.links.entry((from, to)).or_default().passage = passage;
        self.network.borrow_mut().change_links(set);
    }

    /// Opens every link, those that the seed has closed too.
    pub(crate) fn heal(&self) {
        self.note(TEST_HOST, "heals every link");
        self.network.borrow_mut().change_links(|links| {
            links.links.values_mut().for_each(|link| link.passage = Passage::Open);
            links.faults.retain(|_, it| !matches!(it, Fault::Partition(_) | Fault::Block { .. }));
        });
    }
}

//! Hosts, and the starts and ends of their programs.

use super::agenda::Event;
use super::disk::{Disk, SharedDisk};
use super::faults::Fault;
use super::time::HostClock;
use super::{ClockSkew, CoreId, DiskConditions, World};
use crate::util::lock;
use std::any::Any;
use std::cell::{Cell, RefCell, RefMut};
use std::net::IpAddr;
use std::rc::Rc;
use std::task::Waker;
use std::time::{Duration, SystemTime};
use std::{io, mem};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct HostId(u32);

/// Where the test itself runs.
pub(super) const TEST_HOST: HostId = HostId(0);

impl HostId {
    pub(super) fn at(index: usize) -> HostId {
        HostId(index as u32)
    }

    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug)]
pub(crate) struct HostSettings {
    pub(crate) name: String,
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) cores: usize,
    pub(crate) restart_after: Option<Duration>,
}

impl HostSettings {
    pub(crate) fn new(name: String) -> HostSettings {
        HostSettings { name, addresses: Vec::new(), cores: 1, restart_after: None }
    }
}

type Program = Rc<dyn Fn() -> io::Result<()>>;

/// One start of a host's program.
pub(super) struct Process {
    pub(super) host: HostId,
    pub(super) clock: Rc<HostClock>,
    pub(super) disk: SharedDisk,
    pub(super) is_paused: Cell<bool>,
    globals: RefCell<Vec<Rc<dyn Any>>>,
}

impl Process {
    pub(super) fn global<T: Default + 'static>(&self) -> Rc<T> {
        let mut globals = self.globals.borrow_mut();
        globals.iter().find_map(|it| it.clone().downcast().ok()).unwrap_or_else(|| {
            let new = Rc::<T>::default();
            globals.push(new.clone());
            new
        })
    }
}

pub(super) struct Host {
    settings: HostSettings,
    clock: Rc<HostClock>,
    disk: SharedDisk,
    /// `None` for the test's host, and after the end of the run.
    program: Option<Program>,
    process: Option<Rc<Process>>,
    is_paused: bool,
    /// How often its program has ended, and with what error if it last had one.
    ends: u32,
    error: Option<(io::ErrorKind, String)>,
    /// An error that its program returned, and that nobody has heard of.
    unclaimed: Option<String>,
    waiters: Vec<Waker>,
}

impl Host {
    pub(super) fn take_unclaimed(&mut self) -> Option<String> {
        self.unclaimed.take()
    }

    fn new_process(&mut self, host: HostId) -> Rc<Process> {
        let (clock, disk, is_paused) = (self.clock.clone(), self.disk.clone(), Cell::new(false));
        let process = Process { host, clock, disk, is_paused, globals: RefCell::default() };
        self.process.insert(Rc::new(process)).clone()
    }
}

impl World {
    fn host(&self, id: HostId) -> RefMut<'_, Host> {
        RefMut::map(self.hosts.borrow_mut(), |hosts| &mut hosts[id.index()])
    }

    fn add(&self, settings: HostSettings, program: Option<Program>) -> Result<HostId, String> {
        let id = self.network.borrow_mut().links.add_host(&settings.name, &settings.addresses)?;
        self.timeline.add_host(&settings.name);
        let (clock, process, is_paused, ends, error, unclaimed, waiters) = Default::default();
        let host = Host {
            settings,
            program,
            clock,
            disk: Disk::new(),
            process,
            is_paused,
            ends,
            error,
            unclaimed,
            waiters,
        };
        self.hosts.borrow_mut().push(host);
        Ok(id)
    }

    pub(super) fn add_test_host(&self) -> Rc<Process> {
        let host = self.add(HostSettings::new("test".into()), None).expect("it is the first");
        self.host(host).new_process(host)
    }

    /// Adds a host and starts its program. Fails if another has its name or one of its addresses.
    pub(crate) fn add_host(
        self: &Rc<Self>,
        settings: HostSettings,
        program: impl Fn() -> io::Result<()> + Send + Sync + 'static,
    ) -> Result<HostId, String> {
        let host = self.add(settings, Some(Rc::new(program)))?;
        self.start(host);
        Ok(host)
    }

    /// All but the test's.
    pub(crate) fn other_hosts(&self) -> Vec<HostId> {
        (1..self.hosts.borrow().len()).map(HostId::at).collect()
    }

    pub(crate) fn name(&self, host: HostId) -> String {
        self.host(host).settings.name.clone()
    }

    pub(crate) fn cores(&self, host: HostId) -> usize {
        self.host(host).settings.cores
    }

    pub(crate) fn is_the_tests(&self, host: HostId) -> bool {
        host == TEST_HOST
    }

    pub(crate) fn is_running(&self, host: HostId) -> bool {
        self.host(host).process.is_some()
    }

    pub(super) fn is_paused(&self, host: HostId) -> bool {
        self.host(host).process.as_ref().is_some_and(|process| process.is_paused.get())
    }

    /// The `T` of a host's program, if that runs.
    pub(crate) fn global_of<T: Default + 'static>(&self, host: HostId) -> Option<Rc<T>> {
        self.host(host).process.as_ref().map(|process| process.global())
    }

    /// Powers a host on, and starts its program unless that runs.
    pub(crate) fn start(self: &Rc<Self>, id: HostId) {
        let mut host = self.host(id);
        let Some(program) = host.program.clone().filter(|_| host.process.is_none()) else { return };
        let (process, name) = (host.new_process(id), host.settings.name.clone());
        drop(host);
        self.note(id, "starts");
        self.network.borrow_mut().change_links(|links| links.set_powered(id, true));
        self.add_thread(process, name, move |thread| {
            let ended = program();
            if !thread.is_dead() {
                thread.world.exit(id, ended);
            }
        });
        self.apply_pause(id);
    }

    /// Whether its program runs, or will start again by itself.
    pub(super) fn is_meant_to_run(&self, id: HostId) -> bool {
        let is_supervised = self.host(id).settings.restart_after.is_some();
        self.is_running(id) || is_supervised && self.network.borrow().links.is_powered(id)
    }

    pub(super) fn restart_if_due(self: &Rc<Self>, host: HostId, ends: u32) {
        if self.ends(host) == ends && self.is_meant_to_run(host) && !self.is_kept_down(host) {
            self.start(host);
        }
    }

    fn exit(&self, id: HostId, ended: io::Result<()>) {
        let Err(error) = ended else { return self.end_program(id, "ends", None) };
        let mut host = self.host(id);
        if host.settings.restart_after.is_none() && host.unclaimed.is_none() {
            host.unclaimed = Some(format!("the host `{}` failed: {error}", host.settings.name));
        }
        drop(host);
        let text = error.to_string();
        self.end_program(id, &format!("fails: {text}"), Some((error.kind(), text)));
    }

    /// Ends a host's program as `SIGKILL` does. `how` completes a sentence about the host.
    pub(crate) fn kill(&self, id: HostId, how: &str) {
        let error = format!("the host `{}` {how}", self.name(id));
        self.end_program(id, how, Some((io::ErrorKind::Interrupted, error)));
    }

    /// Cuts a host's power.
    pub(crate) fn crash(&self, id: HostId) {
        self.network.borrow_mut().cut_power(id);
        if !self.is_running(id) {
            self.note(id, "loses power");
        }
        self.kill(id, "loses power");
        let mut random = self.network.borrow_mut().agenda.random.fork();
        let losses = lock(&self.host(id).disk).cut_power(&mut random);
        losses.iter().for_each(|loss| self.note(id, loss));
    }

    fn end_program(&self, id: HostId, how: &str, error: Option<(io::ErrorKind, String)>) {
        let Some(process) = self.host(id).process.take() else { return };
        self.note(id, how);
        self.scheduler.borrow_mut().kill_all_of(&process);
        self.network.borrow_mut().close_all_of(id);
        lock(&process.disk).close_all();
        let mut host = self.host(id);
        (host.ends, host.error, host.is_paused) = (host.ends + 1, error, false);
        if let Some(delay) = host.settings.restart_after {
            self.network.borrow_mut().agenda.add(delay, Event::Restart(id, host.ends));
        }
        let waiters = mem::take(&mut host.waiters);
        drop(host);
        if !waiters.is_empty() {
            waiters.into_iter().for_each(Waker::wake);
            // A wake on a core's own thread rings no doorbell, though here that core is waiting.
            self.scheduler.borrow_mut().ring(CoreId(0));
        }
    }

    /// Ends a host with the run. Returns what must be dropped once its threads have been.
    pub(super) fn retire(&self, id: HostId) -> impl Sized + use<> {
        let mut host = self.host(id);
        let (process, waiters) = (host.process.take(), mem::take(&mut host.waiters));
        process.iter().for_each(|process| self.scheduler.borrow_mut().kill_all_of(process));
        (host.program.take(), process.map(|process| process.globals.take()), waiters)
    }

    pub(crate) fn ends(&self, host: HostId) -> u32 {
        self.host(host).ends
    }

    /// How a host's program last ended, unless it runs and has ended only `ends` times.
    pub(crate) fn poll_end(&self, id: HostId, ends: u32, waker: &Waker) -> Option<io::Result<()>> {
        let waker = waker.clone();
        let mut host = self.host(id);
        if host.process.is_some() && host.ends == ends {
            if !host.waiters.iter().any(|other| other.will_wake(&waker)) {
                host.waiters.push(waker);
            }
            return None;
        }
        host.unclaimed = None;
        Some(host.error.clone().map_or(Ok(()), |(kind, text)| Err(io::Error::new(kind, text))))
    }

    pub(crate) fn set_paused(&self, host: HostId, is_paused: bool) {
        self.note(host, if is_paused { "is paused" } else { "is resumed" });
        self.host(host).is_paused = is_paused;
        self.apply_pause(host);
    }

    pub(super) fn apply_pause(&self, id: HostId) {
        let is_chosen =
            self.is_in_force(|fault| matches!(*fault, Fault::Pause(host) if host == id));
        let host = self.host(id);
        if let Some(process) = &host.process
            && process.is_paused.replace(host.is_paused || is_chosen)
        {
            self.scheduler.borrow_mut().review();
        }
    }

    pub(crate) fn set_disk(&self, host: HostId, conditions: DiskConditions) {
        lock(&self.host(host).disk).conditions = conditions;
    }

    pub(crate) fn skew(&self, host: HostId) -> ClockSkew {
        self.host(host).clock.skew()
    }

    /// The skew with which a host's clock now shows `date`, unless that is too far off.
    pub(crate) fn skew_for_date(&self, host: HostId, date: SystemTime) -> Option<ClockSkew> {
        self.host(host).clock.skew_for(date, self.now.get())
    }

    pub(crate) fn set_skew(&self, host: HostId, skew: ClockSkew) {
        self.note(host, &format!("has its clock {skew}"));
        self.host(host).clock.set_skew(skew, self.now.get());
        self.scheduler.borrow_mut().review();
    }
}

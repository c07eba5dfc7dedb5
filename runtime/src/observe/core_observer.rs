//! A core's side of an observer: it answers questions between turns, and takes measurements.

#[cfg(feature = "metrics")]
use super::histograms::Histograms;
use super::observer::Presence;
use super::stall::Watchdog;
use super::{CoreSnapshot, CoreStatus, EntryKind, Lifetime, Metrics, Observer, entry};
use crate::context::inbox::{Inbox, Message};
use crate::context::{Core, PollTracker};
use crate::driver::{Clock, Tick};
use crate::tree::{NodeId, NodePtr, Probe, Tree};
use crate::util::lock;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};
use std::{io, mem};

/// Where the answers to one question gather.
pub(super) struct Reply {
    expected: usize,
    state: Mutex<(BTreeMap<usize, CoreSnapshot>, Option<Waker>)>,
}

impl Reply {
    pub(super) fn new(expected: usize) -> Reply {
        Reply { expected, state: Mutex::default() }
    }

    pub(super) fn answer(&self, snapshot: CoreSnapshot) {
        let mut state = lock(&self.state);
        state.0.insert(snapshot.core, snapshot);
        let waker = state.1.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    pub(super) fn poll(&self, waker: &Waker) -> Poll<()> {
        let mut waker = Some(waker.clone());
        let mut state = lock(&self.state);
        mem::swap(&mut state.1, &mut waker);
        if state.0.len() == self.expected { Poll::Ready(()) } else { Poll::Pending }
    }

    pub(super) fn take(&self) -> BTreeMap<usize, CoreSnapshot> {
        mem::take(&mut lock(&self.state).0)
    }
}

/// Where other threads leave their questions for a core.
pub(super) struct Post {
    inbox: Weak<Inbox>,
    tracker: Option<Arc<PollTracker>>,
    asked: AtomicBool,
    questions: Mutex<Vec<Weak<Reply>>>,
}

impl Post {
    pub(super) fn ask(&self, reply: &Arc<Reply>) {
        let mut questions = lock(&self.questions);
        // Those who gave up on a stalled core must not pile up.
        questions.retain(|question| question.strong_count() > 0);
        questions.push(Arc::downgrade(reply));
        if !self.asked.swap(true, Ordering::AcqRel) {
            // Waking nobody still ends the core's sleep.
            self.inbox
                .upgrade()
                .into_iter()
                .for_each(|inbox| inbox.send(Message::Wake(NodeId::default())));
        }
    }

    pub(super) fn polling(&self) -> Vec<&'static str> {
        self.tracker.as_ref().map_or_else(Vec::new, |tracker| {
            tracker.polling().path.iter().skip(1).copied().collect()
        })
    }
}

/// One runtime's membership of an observer.
pub(crate) struct CoreObserver {
    observer: Observer,
    number: usize,
    clock: Clock,
    post: Arc<Post>,
    #[cfg(feature = "metrics")]
    histograms: Option<Histograms>,
    _watchdog: Option<Watchdog>,
}

impl CoreObserver {
    /// Joins `observer`, as core number `wanted` if that is free.
    pub(crate) fn open(
        observer: &Observer,
        core: &Core,
        wanted: usize,
    ) -> io::Result<Rc<CoreObserver>> {
        let settings = &observer.0.settings;
        let watchdog = settings
            .stall_threshold
            .map(|threshold| Watchdog::start(core, threshold))
            .transpose()?;
        let post = Arc::new(Post {
            inbox: Arc::downgrade(core.inbox_receiver().inbox()),
            tracker: core.tracker.get().cloned(),
            asked: AtomicBool::new(false),
            questions: Mutex::default(),
        });
        let mut cores = lock(&observer.0.cores);
        let is_free = |number: &usize| !matches!(cores.get(number), Some(Presence::Running(_)));
        let number = (wanted..).find(is_free).expect("there are fewer cores than numbers");
        cores.insert(number, Presence::Running(post.clone()));
        let core_observer = Rc::new(CoreObserver {
            observer: observer.clone(),
            number,
            clock: core.clock.clone(),
            post,
            #[cfg(feature = "metrics")]
            histograms: settings.histograms.then(Histograms::default),
            _watchdog: watchdog,
        });
        let measures = settings.timeline > 0;
        #[cfg(feature = "metrics")]
        let measures = measures || settings.histograms;
        if measures {
            core.with_tree(|tree| tree.set_probe(Some(core_observer.clone())));
        }
        Ok(core_observer)
    }

    /// Answers whoever has asked since the last turn.
    #[inline]
    pub(crate) fn attend(&self, core: &Core) {
        if self.post.asked.load(Ordering::Acquire) {
            self.answer(|| CoreSnapshot {
                entries: core.with_tree(|tree| entry::entries(tree, core.clock.now())),
                metrics: self.metrics(core),
                ..CoreSnapshot::empty(self.number, CoreStatus::Running)
            });
        }
    }

    /// Leaves the core's last metrics with the observer.
    pub(crate) fn close(&self, core: &Core) {
        core.with_tree(|tree| tree.set_probe(None));
        let last = CoreSnapshot {
            metrics: self.metrics(core),
            ..CoreSnapshot::empty(self.number, CoreStatus::Stopped)
        };
        lock(&self.observer.0.cores).insert(self.number, Presence::Stopped(Box::new(last.clone())));
        self.answer(|| last);
    }

    #[cold]
    fn answer(&self, snapshot: impl FnOnce() -> CoreSnapshot) {
        let mut questions = lock(&self.post.questions);
        self.post.asked.store(false, Ordering::Release);
        let replies: Vec<_> =
            questions.drain(..).filter_map(|question| question.upgrade()).collect();
        drop(questions);
        if !replies.is_empty() {
            replies
                .iter()
                .zip(std::iter::repeat_n(snapshot(), replies.len()))
                .for_each(|(reply, copy)| reply.answer(copy));
        }
    }

    fn metrics(&self, core: &Core) -> Metrics {
        #[cfg_attr(not(feature = "metrics"), expect(unused_mut))]
        let mut metrics = Metrics::of(core);
        #[cfg(feature = "metrics")]
        self.histograms.iter().for_each(|histograms| histograms.copy_into(&mut metrics));
        metrics
    }

    fn record(&self, tree: &Tree, node: NodePtr, now: Tick) {
        let capacity = self.observer.0.settings.timeline;
        let Some(kind) = EntryKind::of(&node).filter(|_| capacity > 0) else { return };
        let lifetime = Lifetime {
            core: self.number,
            id: tree.task_id(node),
            parent: tree.parent_id(node),
            trace: node.trace_id(),
            name: node.name(),
            kind,
            started: self.clock.instant(node.born()),
            cancelled: node
                .cause()
                .map(|cause| (self.clock.instant(cause.at.max(node.born())), cause.cancelled)),
            ended: self.clock.instant(now),
        };
        let (lifetimes, overwritten) = &mut *lock(&self.observer.0.recorded);
        if lifetimes.len() == capacity {
            lifetimes.pop_front();
            *overwritten += 1;
        }
        lifetimes.push_back(lifetime);
    }
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
impl Probe for CoreObserver {
    fn ended(&self, tree: &Tree, node: NodePtr, now: Tick) {
        self.record(tree, node, now);
        #[cfg(feature = "metrics")]
        self.histograms.iter().for_each(|histograms| histograms.ended(node, now));
    }

    fn promoted(&self, task: NodePtr, now: Tick) {
        #[cfg(feature = "metrics")]
        self.histograms.iter().for_each(|histograms| histograms.dequeued(task, now));
    }

    fn failed(&self, scope: &'static str, failures: usize) {
        #[cfg(feature = "metrics")]
        self.histograms.iter().for_each(|histograms| histograms.failed(scope, failures));
    }
}

//! Random programs.

use fastrand::Rng;
use std::iter;
use std::time::Duration;

/// How many connections a program shares among all its tasks.
pub(super) const WIRES: usize = 2;

pub(super) type Steps = Vec<Step>;

#[derive(Debug)]
pub(super) enum Step {
    /// One of the runtime's waits. If it fails, the steps after it run only if `swallow` is set.
    Wait {
        wait: Wait,
        swallow: bool,
    },
    Fail,
    Panic,
    /// Waits for ever on a future from elsewhere.
    Hang,
    /// Swallows `Cancelled` for ever, from a timer or from another wait.
    Resist {
        sleeps: bool,
    },
    Timeout {
        budget: Duration,
        steps: Steps,
        swallow: bool,
    },
    Within {
        budget: Duration,
        steps: Steps,
    },
    Shield {
        grace: Duration,
        steps: Steps,
    },
    /// Begins a wait inside a timeout, and finishes it after that has returned.
    Outlive {
        budget: Duration,
        wait: Wait,
    },
    /// Runs both, and drops the slower.
    Select(Steps, Steps),
    /// Runs both in our own `select!`.
    OwnSelect(Steps, Steps),
    Race(Steps, Steps),
    Join(Steps, Steps),
    /// Polls the steps only when a waker of its own was called, as `FuturesUnordered` does.
    Rewrap(Steps),
    Scope(Box<ScopePlan>),
    // The rest act on the nearest scope.
    Spawn {
        steps: Steps,
        background: bool,
        then: Then,
    },
    Defer {
        grace: Duration,
        steps: Steps,
    },
    Own,
    CancelChildren,
    CancelScope,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Wait {
    Sleep(Duration),
    Yield,
    /// Takes a buffer, and keeps it for a while.
    Hold(Duration),
    /// Takes the program's one permit, and keeps it for a while.
    Lock(Duration),
    Recv {
        wire: usize,
        put_back: bool,
    },
    ReadExact {
        wire: usize,
        len: usize,
    },
    Send {
        wire: usize,
        len: usize,
        from: Source,
    },
    Accept,
    Connect,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Vec,
    Parts,
    Pool,
}

/// What a spawner does with its task.
#[derive(Clone, Copy, Debug)]
pub(super) enum Then {
    Drop,
    Await,
    CancelAfter(Duration),
}

#[derive(Debug)]
pub(super) struct ScopePlan {
    pub budget: Duration,
    pub limit: usize,
    pub buffer_limit: usize,
    pub reserve: bool,
    /// A supervisor lets the other children go on after a failure.
    pub supervised: bool,
    pub swallow: bool,
    /// Its error is passed on as its first cause alone.
    pub into_cause: bool,
    pub body: Steps,
}

impl ScopePlan {
    fn plain(budget: Duration, body: Steps) -> ScopePlan {
        let (limit, buffer_limit) = (usize::MAX, usize::MAX);
        ScopePlan {
            budget,
            limit,
            buffer_limit,
            reserve: false,
            supervised: true,
            swallow: true,
            into_cause: false,
            body,
        }
    }
}

/// A few random trees beside peers that keep sending, receiving and connecting. Whatever still
/// waits after `budget` is cancelled.
pub(super) fn program(random: &mut Rng, budget: Duration) -> ScopePlan {
    let mut planner = Planner { steps_left: random.usize(10..80), random };
    let mut tasks: Vec<_> = (0..3).map(|_| planner.peer()).collect();
    while planner.steps_left > 0 {
        tasks.push(vec![planner.scope(0)]);
    }
    let spawn = |steps| Step::Spawn { steps, background: false, then: Then::Drop };
    ScopePlan::plain(budget, tasks.into_iter().map(spawn).collect())
}

struct Planner<'a> {
    random: &'a mut Rng,
    steps_left: usize,
}

impl Planner<'_> {
    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    /// Mostly as long as an operation takes, so that the two race, and coarse, so that some tie.
    fn duration(&mut self) -> Duration {
        Duration::from_micros(match self.random.u32(..16) {
            0 => 0,
            1..=10 => 5 * self.random.u64(1..10),
            11..=13 => 50 * self.random.u64(1..10),
            _ => 500 * self.random.u64(1..8),
        })
    }

    fn limit(&mut self) -> usize {
        if self.one_in(4) { self.random.usize(1..4) } else { usize::MAX }
    }

    fn peer(&mut self) -> Steps {
        let count = self.random.usize(..8);
        let round = || {
            let pause = Step::Wait { wait: Wait::Sleep(self.duration()), swallow: false };
            let steps = vec![Step::Wait { wait: self.io(), swallow: false }];
            [pause, Step::Timeout { budget: self.duration(), steps, swallow: true }]
        };
        iter::repeat_with(round).take(count).flatten().collect()
    }

    fn io(&mut self) -> Wait {
        let (wire, len) = (self.random.usize(..WIRES), self.random.usize(1..100));
        match self.random.u32(..12) {
            0..=2 => Wait::Recv { wire, put_back: self.one_in(6) },
            3..=4 => Wait::ReadExact { wire, len },
            5..=7 => Wait::Send { wire, len, from: Source::Vec },
            8 => Wait::Send { wire, len, from: Source::Parts },
            9 => Wait::Send { wire, len, from: Source::Pool },
            10 => Wait::Accept,
            _ => Wait::Connect,
        }
    }

    fn steps(&mut self, depth: u32) -> Steps {
        let count = self.random.usize(1..5).min(self.steps_left);
        self.steps_left -= count;
        (0..count).map(|_| self.step(depth + 1)).collect()
    }

    fn failing_cleanup(&mut self) -> Steps {
        vec![Step::Wait { wait: Wait::Sleep(self.duration()), swallow: false }, Step::Fail]
    }

    fn scope(&mut self, depth: u32) -> Step {
        let children = self.random.usize(..4);
        let mut body: Steps = (0..children).map(|_| self.spawn(depth + 1)).collect();
        body.extend(self.steps(depth));
        Step::Scope(Box::new(ScopePlan {
            budget: if self.one_in(2) { self.duration() * 3 } else { Duration::MAX },
            limit: self.limit(),
            buffer_limit: self.limit(),
            reserve: self.one_in(10),
            supervised: self.one_in(4),
            swallow: self.one_in(2),
            into_cause: self.one_in(3),
            body,
        }))
    }

    fn spawn(&mut self, depth: u32) -> Step {
        let then = match self.random.u32(..8) {
            0 => Then::Await,
            1 => Then::CancelAfter(self.duration()),
            _ => Then::Drop,
        };
        Step::Spawn { steps: self.steps(depth), background: self.one_in(8), then }
    }

    fn step(&mut self, depth: u32) -> Step {
        let swallow = self.one_in(4);
        let wait = |wait| Step::Wait { wait, swallow };
        match self.random.u32(..if depth < 6 { 112 } else { 60 }) {
            0..=31 => wait(self.io()),
            32..=38 => wait(Wait::Sleep(self.duration())),
            39..=40 => wait(Wait::Yield),
            41..=44 => wait(Wait::Hold(self.duration())),
            45..=46 => wait(Wait::Lock(self.duration())),
            47..=49 => Step::Fail,
            50..=51 => Step::Panic,
            52 if self.one_in(16) => Step::Resist { sleeps: self.one_in(2) },
            52..=53 => Step::Hang,
            54..=56 => Step::Own,
            57..=58 => Step::CancelChildren,
            59 => Step::CancelScope,
            60 => Step::Outlive { budget: self.duration(), wait: self.io() },
            61..=64 => Step::Timeout {
                budget: self.duration(),
                steps: vec![wait(self.io())],
                swallow: true,
            },
            65..=69 => Step::Timeout { budget: self.duration(), steps: self.steps(depth), swallow },
            70..=73 => Step::Shield { grace: self.duration(), steps: self.steps(depth) },
            74..=79 => Step::Select(self.steps(depth), self.steps(depth)),
            80..=82 => Step::Join(self.steps(depth), self.steps(depth)),
            83..=85 => Step::Rewrap(self.steps(depth)),
            86..=91 => self.scope(depth),
            92..=95 => self.spawn(depth),
            96..=98 => Step::Within { budget: self.duration(), steps: self.steps(depth) },
            99..=101 => Step::OwnSelect(self.steps(depth), self.steps(depth)),
            102..=103 => Step::Race(self.steps(depth), self.steps(depth)),
            104..=105 => Step::Shield { grace: self.duration(), steps: self.failing_cleanup() },
            106..=107 => Step::Defer { grace: self.duration(), steps: self.failing_cleanup() },
            _ => Step::Defer { grace: self.duration(), steps: self.steps(depth) },
        }
    }
}

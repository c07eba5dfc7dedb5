//! Letting the seed choose the faults.

use super::{FaultKind, Host, caller};
use std::time::Duration;

/// The faults that a seed may choose from.
///
/// If the test then fails, [`run`](super::run) tries the seed again with fewer of them, and prints
/// those that it needs.
///
/// ```
/// use ringfence::sim::{self, Faults};
/// use ringfence::time::sleep;
/// use std::time::Duration;
///
/// sim::run(0..10, async || {
///     let db = sim::host("db").start(async || Ok(sleep(Duration::MAX).await?));
///     Faults::new().inject(Duration::from_secs(60));
///     sleep(Duration::from_secs(61)).await.unwrap();
///     assert!(db.is_running());
/// });
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `inject` is called"]
pub struct Faults {
    kinds: Vec<FaultKind>,
    hosts: Option<Vec<Host>>,
    most: Option<usize>,
}

impl Default for Faults {
    fn default() -> Faults {
        Faults::new()
    }
}

impl Faults {
    /// Every kind, on every host but the test's, and up to four faults for each host.
    pub fn new() -> Faults {
        Faults { kinds: FaultKind::ALL.to_vec(), hosts: None, most: None }
    }

    /// Keeps only these kinds.
    pub fn only(mut self, kinds: &[FaultKind]) -> Self {
        self.kinds.retain(|kind| kinds.contains(kind));
        self
    }

    /// Leaves these kinds out.
    pub fn except(mut self, kinds: &[FaultKind]) -> Self {
        self.kinds.retain(|kind| !kinds.contains(kind));
        self
    }

    /// Strikes only these hosts, and their links to each other and to the test's.
    pub fn hosts(self, hosts: &[Host]) -> Self {
        Faults { hosts: Some(hosts.to_vec()), ..self }
    }

    /// The most faults that one seed chooses.
    ///
    /// # Panics
    /// Unless it is from 1 to 10,000.
    #[track_caller]
    pub fn at_most(self, count: usize) -> Self {
        assert!((1..=10_000).contains(&count), "the most faults are {count}: choose 1 to 10,000");
        Faults { most: Some(count), ..self }
    }

    /// Has the seed choose at least one fault, and returns. All begin and end within `span` from now,
    /// and the hosts that they have stopped are then started again.
    ///
    /// # Panics
    /// Outside the simulator, if no kind or no host is left, and if the test's host was named.
    #[track_caller]
    pub fn inject(&self, span: Duration) {
        let thread = caller();
        let hosts = match &self.hosts {
            Some(hosts) => hosts.iter().map(|host| host.id_with_program(&thread)).collect(),
            None => thread.world.other_hosts(),
        };
        assert!(!hosts.is_empty(), "there is no host to break: start one with `sim::host` first");
        assert!(!self.kinds.is_empty(), "every kind of fault was left out: keep at least one");
        thread.world.choose_faults(&self.kinds, &hosts, self.most, span);
    }
}

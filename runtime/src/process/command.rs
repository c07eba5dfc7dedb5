//! Describing a process, and starting it.

use super::child::{Child, End};
use super::group::Group;
use super::pipes::read_both;
use crate::context::Core;
use crate::io::{PipeReader, PipeWriter};
use crate::scope::Scope;
use crate::sync::oneshot;
use crate::task::cancellable;
use crate::util::{OnDrop, affinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use std::ffi::OsStr;
use std::future::ready;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, ExitStatus, Output, Stdio};
use std::rc::Rc;
use std::time::Duration;

/// A program to run, with the builder calls of [`std::process::Command`].
///
/// Starting it holds up the core until the program is loaded. The child has no controlling terminal,
/// and does not share the pin of its core. If this process dies first, the child gets `SIGTERM`.
///
/// ```
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let output = ringfence::process::Command::new("uname").arg("-s").output().await?;
/// assert_eq!(output.stdout, b"Linux\n");
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct Command {
    inner: process::Command,
    /// Which of the standard input, output and error the caller has chosen.
    is_chosen: [bool; 3],
    grace: Duration,
    output_limit: usize,
}

/// A process that has just been started.
struct Started {
    group: Group,
    stdin: Option<PipeWriter>,
    stdout: Option<PipeReader>,
    stderr: Option<PipeReader>,
}

macro_rules! as_in_std {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, $($argument: $type),*) -> &mut Command {
            self.inner.$name($($argument),*);
            self
        }
    )*};
}

impl Command {
    /// Describes a run of `program`, which is looked for in `PATH` unless it has a slash.
    pub fn new(program: impl AsRef<OsStr>) -> Command {
        let mut inner = process::Command::new(program);
        // SAFETY: `prepare_child` makes system calls, and neither allocates nor locks.
        unsafe { inner.pre_exec(prepare_child) };
        Command {
            inner,
            is_chosen: [false; 3],
            grace: Duration::from_secs(5),
            output_limit: 256 << 20,
        }
    }

    as_in_std! {
        /// Adds an argument. No shell reads it.
        arg(arg: impl AsRef<OsStr>);
        /// Adds several arguments.
        args(args: impl IntoIterator<Item: AsRef<OsStr>>);
        /// Sets the name that the program sees as its own.
        arg0(name: impl AsRef<OsStr>);
        /// Sets an environment variable.
        env(name: impl AsRef<OsStr>, value: impl AsRef<OsStr>);
        /// Sets several environment variables.
        envs(variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>);
        /// Leaves out an environment variable.
        env_remove(name: impl AsRef<OsStr>);
        /// Leaves out every environment variable but those that are set later.
        env_clear();
        /// Sets the working directory.
        current_dir(dir: impl AsRef<Path>);
        /// Runs it as another user.
        uid(id: u32);
        /// Runs it with another group id.
        gid(id: u32);
    }

    /// Sets its standard input. By default it is inherited, but [`output`](Self::output) gives none.
    pub fn stdin(&mut self, stdio: impl Into<Stdio>) -> &mut Command {
        self.inner.stdin(stdio);
        self.is_chosen[0] = true;
        self
    }

    /// Sets its standard output. By default it is inherited, but `output` collects it.
    pub fn stdout(&mut self, stdio: impl Into<Stdio>) -> &mut Command {
        self.inner.stdout(stdio);
        self.is_chosen[1] = true;
        self
    }

    /// Sets its standard error. By default it is inherited, but `output` collects it.
    pub fn stderr(&mut self, stdio: impl Into<Stdio>) -> &mut Command {
        self.inner.stderr(stdio);
        self.is_chosen[2] = true;
        self
    }

    /// How long its group has between `SIGTERM` and `SIGKILL`. The default is 5 seconds.
    pub fn grace(&mut self, grace: Duration) -> &mut Command {
        self.grace = grace;
        self
    }

    /// The most bytes that [`output`](Self::output) collects from each pipe. The default is 256 MiB.
    pub fn output_limit(&mut self, bytes: usize) -> &mut Command {
        self.output_limit = bytes;
        self
    }

    /// What has been set, for std's `get_` calls.
    #[must_use]
    pub fn as_std(&self) -> &process::Command {
        &self.inner
    }

    /// Runs it to its end. A status other than success is no error.
    ///
    /// # Errors
    /// If it cannot be started. `Unsupported` in the simulator.
    ///
    /// # Cancellation
    /// In a cancelled scope nothing is started. Later, its group gets `SIGTERM`, then `SIGKILL` after
    /// the [grace period](Self::grace), and this fails once all of it has ended. Dropping the future
    /// sends `SIGKILL` at once. What the program has done cannot be undone.
    pub async fn status(&mut self) -> io::Result<ExitStatus> {
        cancellable("process", ready(())).await?;
        let Started { group, stdin, stdout: _stdout, stderr: _stderr } = self.start(INHERITED)?;
        drop(stdin);
        let status = group.exited().await;
        group.stop().await;
        status
    }

    /// Runs it until it has exited and both its outputs have ended, and collects those.
    ///
    /// # Errors
    /// As for [`status`](Self::status). Past the [`output_limit`](Self::output_limit) it is stopped,
    /// and the error is `QuotaExceeded`.
    ///
    /// # Cancellation
    /// As for `status`. What it wrote is lost.
    pub async fn output(&mut self) -> io::Result<Output> {
        cancellable("process", ready(())).await?;
        let Started { group, stdin, stdout, stderr } = self.start(COLLECTED)?;
        drop(stdin);
        let output = async {
            let (stdout, stderr) =
                read_both(stdout.as_ref(), stderr.as_ref(), self.output_limit).await?;
            Ok(Output { status: group.exited().await?, stdout, stderr })
        };
        let output = output.await;
        // The pipes are still open, so that a last message does not end its cleanup with `SIGPIPE`.
        group.stop().await;
        output
    }

    /// Starts it as a child of `scope`, which waits for it as for a task. Its status, whatever that
    /// is, does not fail the scope.
    ///
    /// ```
    /// use ringfence::{process::Command, scope};
    /// use std::{io, process::Stdio};
    ///
    /// let sorting = scope("sort").fail_fast(async |s| -> io::Result<_> {
    ///     let sort = Command::new("sort").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn(s)?;
    ///     sort.stdin.as_ref().expect("it is piped").send_all("b\na\n").await?;
    ///     sort.wait_with_output().await
    /// });
    /// assert_eq!(ringfence::Runtime::new()?.block_on(sorting)?.stdout, b"a\nb\n");
    /// # io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// As for [`status`](Self::status), and if the scope takes no more children.
    ///
    /// # Cancellation
    /// When the scope is cancelled, the process is stopped as for `status`.
    pub fn spawn<'s, E>(&mut self, scope: &'s Scope<'s, '_, E>) -> io::Result<Child<'s>> {
        let child = self.spawn_background(scope)?;
        // Apart from the owner, which must never queue under the scope's limit.
        let end = child.end.clone();
        scope.spawn("process exit", async move { Ok(_ = end.is_over.wait().await) });
        Ok(child)
    }

    /// Like [`spawn`](Self::spawn), for a helper that is stopped once the scope's body and its other
    /// children have ended.
    ///
    /// # Errors
    /// As for `spawn`.
    ///
    /// # Cancellation
    /// As for `spawn`.
    pub fn spawn_background<'s, E>(
        &mut self,
        scope: &'s Scope<'s, '_, E>,
    ) -> io::Result<Child<'s>> {
        Core::current().check()?;
        let (end, (hand_over, handed)) = (Rc::<End>::default(), oneshot::<Rc<Group>>());
        let (ended, is_over) = (end.clone(), end.clone());
        let is_over = OnDrop(move || is_over.is_over.set());
        // Before the process, so that a scope which refuses the task starts nothing.
        let owner = scope.spawn_background("process", async move {
            let _is_over = is_over;
            if let Some(group) = handed.try_recv() {
                let _ = group.exited().await;
                group.stop().await;
                ended.status.get_or_init(|| group.status());
            }
            Ok(())
        });
        if hand_over.is_closed() {
            return Err(io::Error::other("the scope takes no more children: open a new one"));
        }
        let Started { group, stdin, stdout, stderr } = self.start(INHERITED)?;
        let (id, output_limit, owned) = (group.id(), self.output_limit, Rc::new(group));
        let group = Rc::downgrade(&owned);
        hand_over.send(owned)?;
        Ok(Child { stdin, stdout, stderr, id, output_limit, owner, group, end })
    }

    fn start(&mut self, defaults: Defaults) -> io::Result<Started> {
        Core::require_real("processes")?;
        let setters = [process::Command::stdin, process::Command::stdout, process::Command::stderr];
        for index in (0..3).filter(|&index| !self.is_chosen[index]) {
            setters[index](&mut self.inner, defaults[index]());
        }
        let child = self.inner.spawn().map_err(|error| {
            let dir = self.inner.get_current_dir().map(|dir| format!(" in {dir:?}"));
            let (program, dir) = (self.inner.get_program(), dir.unwrap_or_default());
            io::Error::new(error.kind(), format!("cannot start {program:?}{dir}: {error}"))
        })?;
        Ok(Started {
            group: Group::new(child.id(), self.grace)?,
            stdin: child.stdin.map(|pipe| PipeWriter::from_fd(pipe.into())).transpose()?,
            stdout: child.stdout.map(|pipe| PipeReader::from_fd(pipe.into())).transpose()?,
            stderr: child.stderr.map(|pipe| PipeReader::from_fd(pipe.into())).transpose()?,
        })
    }
}

/// The standard input, output and error of a child, where the caller has not chosen them.
type Defaults = [fn() -> Stdio; 3];
const INHERITED: Defaults = [Stdio::inherit; 3];
const COLLECTED: Defaults = [Stdio::null, Stdio::piped, Stdio::piped];

/// Runs in the child, between `fork` and `exec`.
fn prepare_child() -> io::Result<()> {
    // A mere group would be in its terminal's background, and would hang at its first read there.
    nix::unistd::setsid()?;
    // Ctrl-C no longer reaches the child, and may end this process with no cleanup.
    set_pdeathsig(Signal::SIGTERM)?;
    SigSet::empty().thread_set_mask()?;
    affinity::unpinner()();
    Ok(())
}

//! A future's hold on a kernel operation.

use crate::context::Core;
use crate::driver::{Request, Sink};
use crate::error::Cancelled;
use crate::tree::{Kind, NodeId, NodePtr, Notify, Work};
use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll};

/// An operation that a future waits for. It belongs to the node that was being polled when the
/// hold began. Dropping the hold cancels the operation, and leaves it for that node to await.
pub(crate) struct Op {
    core: Rc<Core>,
    /// `None` only while a hold that leaves it standing ends.
    node: Option<NodePtr>,
}

impl Op {
    /// Starts an operation. The caller has been admitted, so its node is not cancelled. `request` is
    /// called when its place is ready, which saves moving it.
    pub(crate) fn start(
        core: &Rc<Core>,
        notify: Notify,
        sink: Rc<dyn Sink>,
        request: impl FnOnce() -> Request,
    ) -> Op {
        let submit = |slot| core.driver().submit(slot, sink, request);
        let node = core.tree.insert_op(core.node(), notify, submit);
        core.guest.recall();
        Op { core: core.clone(), node: Some(node) }
    }

    /// Takes hold of an operation, if it is standing.
    #[inline]
    pub(crate) fn resume(core: &Rc<Core>, node: NodePtr, notify: Notify) -> Option<Op> {
        if !node.is_standing() {
            return None;
        }
        core.with_tree(|tree| tree.resume(node, core.node(), notify));
        Some(Op { core: core.clone(), node: Some(node) })
    }

    #[inline]
    pub(crate) fn node(&self) -> NodePtr {
        self.node.expect("the hold has not ended")
    }

    /// Ends the hold, and leaves the operation armed under `home` if it is still in flight.
    #[inline]
    pub(crate) fn leave_standing(mut self, home: NodeId) {
        let (tree, node) = (&self.core.tree, self.node());
        // It may be the wrong node, since a pool can come from another runtime (the tree's rule 3).
        let home = tree.resolve(home).filter(|home| home.kind() == Kind::Scope);
        if let (Work::InFlight, Some(home)) = (node.work(), home) {
            self.node = None;
            tree.detach(node);
            tree.adopt(node, home);
            self.core.flush();
        }
    }

    /// Waits for the final completion: a count, or a negated error number.
    #[inline]
    pub(crate) fn poll_end(&self, cx: &Context<'_>) -> Poll<i32> {
        self.core.assert_current();
        if let Some(result) = self.node().result() {
            return Poll::Ready(result);
        }
        self.core.set_waker(self.node(), cx.waker());
        Poll::Pending
    }

    /// Fails if the operation's scope cancelled it, which then counts as a wait cut short.
    pub(crate) fn check(&self) -> Result<(), Cancelled> {
        self.node().check()
    }

    /// The kernel's answer, which stands even if the scope was cancelled meanwhile (G4).
    #[inline]
    pub(crate) fn outcome(&self, result: i32) -> io::Result<usize> {
        if result == -libc::ECANCELED {
            self.check()?;
        }
        usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
    }
}

impl Drop for Op {
    #[inline]
    fn drop(&mut self) {
        if let Some(node) = self.node {
            self.core.with_tree(|tree| tree.release(node));
        }
    }
}

/// Runs a request whose fruits nobody needs if its future is gone. Returns it with its count or
/// its error, unless it was refused.
pub(crate) async fn run(
    core: &Rc<Core>,
    request: Request,
) -> Result<(Request, io::Result<usize>), Cancelled> {
    struct Returned(Cell<Option<Request>>);
    impl Sink for Returned {
        fn ended(&self, request: Request, _: i32) {
            self.0.set(Some(request));
        }
    }

    let returned = Rc::new(Returned(Cell::new(None)));
    let mut request = Some(request);
    let op = poll_fn(|cx| {
        core.assert_current();
        core.admit(cx).map_ok(|()| {
            let request = request.take().expect("it starts once");
            Op::start(core, core.notify(cx.waker()), returned.clone(), || request)
        })
    })
    .await?;
    let count = op.outcome(poll_fn(|cx| op.poll_end(cx)).await);
    Ok((returned.0.take().expect("the sink has it back before the operation ends"), count))
}

//! Every operation, interrupted at every moment in every manner, on every backend that has it.
//!
//! A [`Row`] is an operation with its peer. On a real backend the peer acts through plain system
//! calls, so that the kernel can have an answer of which the runtime has not yet heard.

mod cell;
mod connections;
mod descriptors;
mod files;
mod streams;

use ringfence::buf::Pool;
use ringfence::{Runtime, sim};
use ringfence_testkit::{in_own_process, open_descriptors, with_real_backends};
use std::io;
use streams::{Tcp, Unix};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Moment {
    /// It has been polled, and the driver has not had a turn.
    BeforeSubmission,
    InFlight,
    /// The peer has acted, and the driver has not had a turn.
    Racing,
    /// The driver has its completion, and its future has not been polled.
    Completed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Manner {
    Deadline,
    SiblingFailure,
    FutureDropped,
    ScopeDropped,
    RuntimeDropped,
}

const MANNERS: [Manner; 5] = [
    Manner::Deadline,
    Manner::SiblingFailure,
    Manner::FutureDropped,
    Manner::ScopeDropped,
    Manner::RuntimeDropped,
];

/// What the caller of an operation saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Seen {
    Success,
    Cancelled,
    /// Its future was dropped.
    Nothing,
}

/// What it takes for an operation to complete.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Needs {
    Nothing,
    /// One call of [`Row::oblige`], which is made by the end of every cell.
    OneAct,
    /// Calls of `oblige` for as long as it goes on.
    Draining,
}

trait Row: Sized + 'static {
    const NEEDS: Needs = Needs::OneAct;
    /// The first completion is the whole answer, so it must be delivered (G4). Others, such as
    /// readiness, leave what came where the next call finds it.
    const ANSWER_STANDS: bool = true;
    const MOMENTS: &[Moment] =
        &[Moment::BeforeSubmission, Moment::InFlight, Moment::Racing, Moment::Completed];

    async fn new() -> Self;

    /// The operation. It records what it is given.
    async fn call(&self, pool: Pool<'_>) -> io::Result<()>;

    /// The peer does what the operation waits for.
    async fn oblige(&self, _: Pool<'_>) {}

    /// Checks at the peer that nothing was lost, doubled or left open.
    async fn verify(self, pool: Pool<'_>, seen: Seen);

    /// Checks what can be checked when the runtime is gone.
    fn verify_without_runtime(self) {}
}

fn all_cells<R: Row>(builder: &ringfence::Builder) {
    for (&moment, manner) in R::MOMENTS.iter().flat_map(|it| MANNERS.map(|manner| (it, manner))) {
        println!("{moment:?}, {manner:?}");
        let before = open_descriptors();
        cell::run::<R>(builder, moment, manner);
        assert_eq!(open_descriptors(), before, "G5: descriptors open");
    }
}

fn real<R: Row>() {
    with_real_backends(|builder| all_cells::<R>(&builder));
}

fn everywhere<R: Row>() {
    real::<R>();
    sim::for_each_seed(0..16, |seed| all_cells::<R>(&Runtime::builder().simulate(seed)));
}

macro_rules! rows {
    ($($name:ident: $backends:ident $row:ty,)*) => {$(
        #[test]
        fn $name() {
            in_own_process($backends::<$row>);
        }
    )*};
}

rows! {
    tcp_recv: everywhere streams::Recv<Tcp, false>,
    tcp_read_exact: everywhere streams::Recv<Tcp, true>,
    tcp_send_all: everywhere streams::Send<Tcp, false>,
    tcp_send_vectored: everywhere streams::Send<Tcp, true>,
    tcp_accept: everywhere connections::Accept<Tcp>,
    tcp_connect: everywhere connections::Connect<Tcp>,
    tcp_connect_to_a_full_backlog: everywhere connections::StalledConnect,
    tcp_connect_to_several: everywhere connections::ConnectToSeveral,
    tcp_send_file: real streams::SendFile<false>,
    tcp_send_file_by_copying: real streams::SendFile<true>,
    unix_recv: real streams::Recv<Unix, false>,
    unix_read_exact: real streams::Recv<Unix, true>,
    unix_send_all: real streams::Send<Unix, false>,
    unix_send_vectored: real streams::Send<Unix, true>,
    unix_accept: real connections::Accept<Unix>,
    unix_connect: real connections::Connect<Unix>,
    unix_connect_to_a_full_backlog: real connections::CrowdedConnect,
    udp_recv: real descriptors::UdpRecv<{ descriptors::PLAIN }>,
    udp_recv_ahead: real descriptors::UdpRecv<{ descriptors::AHEAD }>,
    udp_recv_batch: real descriptors::UdpRecv<{ descriptors::BATCH }>,
    udp_send_batch: real descriptors::UdpSendBatch,
    unix_datagram_send: real descriptors::DatagramSend,
    pipe_recv: real descriptors::PipeRecv,
    pipe_send_all: real descriptors::PipeSend,
    readiness: real descriptors::Readiness,
    file_open: real files::Open,
    file_read: real files::Read,
    file_read_cold: real files::ColdRead,
    file_read_direct: real files::DirectRead,
    file_write: real files::Write,
    file_write_vectored: real files::WriteVectored,
    file_append: real files::Append,
    file_allocate: real files::Allocate,
    file_lock: real files::Lock,
    read_dir: real files::ReadDir,
    file_sync: real files::Sync,
    file_rename: real files::Rename,
}

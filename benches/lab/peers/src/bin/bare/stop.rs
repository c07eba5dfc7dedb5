//! Stops parked reads the cheapest way known: by id, newest first, reaping as it goes.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use io_uring::types::Fd;
use io_uring::{opcode, squeue};
use lab::micro::{self, Job, Sample};
use lab::ring::Ring;

const BATCH: usize = 64;

pub fn serve() -> Result<()> {
    let mut ring = Ring::new()?;
    for job in micro::jobs() {
        let Job::Stop { reads } = job? else { bail!("a bare ring has no tasks to measure") };
        let sockets = park(&mut ring, reads)?;
        let start = Instant::now();
        stop(&mut ring, sockets)?;
        lab::report(&Sample::since(start, reads))?;
    }
    Ok(())
}

fn id(socket: &UdpSocket) -> u64 {
    socket.as_raw_fd() as u64
}

fn park(ring: &mut Ring, reads: usize) -> Result<Vec<UdpSocket>> {
    let sink = vec![0; 64].leak();
    let sockets = (0..reads).map(|_| micro::udp_socket()).collect::<Result<Vec<_>, _>>()?;
    for socket in &sockets {
        let read = opcode::Recv::new(Fd(socket.as_raw_fd()), sink.as_mut_ptr(), sink.len() as u32);
        // SAFETY: the sink is leaked, and never read.
        unsafe { ring.push(&read.build().user_data(id(socket))) }?;
    }
    ring.enter(0, None)?;
    std::thread::sleep(Duration::from_millis(10));
    Ok(sockets)
}

fn stop(ring: &mut Ring, mut sockets: Vec<UdpSocket>) -> Result<()> {
    while !sockets.is_empty() {
        let batch = sockets.split_off(sockets.len().saturating_sub(BATCH));
        for socket in batch.iter().rev() {
            let cancel = opcode::AsyncCancel::new(id(socket)).build();
            // SAFETY: it points to nothing.
            unsafe { ring.push(&cancel.flags(squeue::Flags::SKIP_SUCCESS)) }?;
        }
        ring.enter(batch.len(), Some(Duration::from_secs(1)))?;
        for _ in &batch {
            let result = ring.pop().map(|completion| completion.result());
            ensure!(result == Some(-libc::ECANCELED), "a read ended with {result:?}");
        }
    }
    Ok(())
}

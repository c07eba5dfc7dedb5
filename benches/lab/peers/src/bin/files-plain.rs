//! The file jobs with no runtime, one call at a time: plain blocking calls, or with `--ring`, the
//! writes and syncs on a bare io_uring.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{opcode, squeue};
use lab::files::{self, BLOCK, RECORD, Work};
use lab::ring::Ring;

#[repr(align(4096))]
struct Aligned([u8; BLOCK]);

fn main() -> Result<()> {
    let mut ring = std::env::args().any(|word| word == "--ring").then(Ring::new).transpose()?;
    let mut block = Aligned([0; BLOCK]);
    files::serve(|job, file, run| {
        while let Some(offset) = run.next_offset() {
            match (job.work, &mut ring) {
                (Work::Read | Work::ReadDirect, _) => {
                    file.read_exact_at(&mut block.0, offset)?;
                    files::check(&block.0, offset)?;
                }
                (Work::WriteSynced, _) => file.write_all_at(&RECORD, offset)?,
                (Work::WriteAndSync | Work::AppendAndSync, None) => {
                    file.write_all_at(&RECORD, offset)?;
                    file.sync_data()?;
                }
                (Work::WriteAndSync | Work::AppendAndSync, Some(ring)) => {
                    let fd = Fd(file.as_raw_fd());
                    let write = opcode::Write::new(fd, RECORD.as_ptr(), BLOCK as u32);
                    complete(ring, &write.offset(offset).build(), BLOCK as i32)?;
                    complete(ring, &opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(), 0)?;
                }
            }
        }
        Ok(())
    })
}

fn complete(ring: &mut Ring, request: &squeue::Entry, expected: i32) -> Result<()> {
    // SAFETY: this program's requests point only to `RECORD`, which is static.
    unsafe { ring.push(request) }?;
    loop {
        ring.enter(1, None)?;
        if let Some(completion) = ring.pop() {
            ensure!(completion.result() == expected, "the ring answered {}", completion.result());
            return Ok(());
        }
    }
}

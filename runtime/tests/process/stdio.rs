//! This process's own standard streams, which each test replaces in a process of its own.

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use ringfence::io::{PipeReader, Stderr, stderr, stdin, stdout};
use ringfence::scope;
use ringfence::time::timeout;
use ringfence_testkit::*;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::ptr::{null, null_mut};

/// A reading and a writing end of each kind.
fn channels() -> [(OwnedFd, OwnedFd); 2] {
    let (pipe, sockets) = (io::pipe().unwrap(), UnixStream::pair().unwrap());
    [(pipe.0.into(), pipe.1.into()), (sockets.0.into(), sockets.1.into())]
}

fn is_blocking(fd: impl AsFd) -> bool {
    fcntl(fd, FcntlArg::F_GETFL).unwrap() & OFlag::O_NONBLOCK.bits() == 0
}

/// The standard output, as it is while `fd` stands in for it.
fn stdout_as(fd: OwnedFd) -> ringfence::io::Stdout {
    let real = io::stdout().as_fd().try_clone_to_owned().unwrap();
    dup2_stdout(fd).unwrap();
    let output = stdout().unwrap();
    assert!(is_blocking(io::stdout()));
    dup2_stdout(real).unwrap();
    output
}

#[test]
fn a_read_of_standard_input_can_be_cancelled_and_loses_nothing() {
    in_own_process(|| {
        with_real_pools(async |pool| {
            for (reader, writer) in channels() {
                dup2_stdin(reader)?;
                let input = stdin()?;
                assert_eq!(
                    timeout(SHORT, input.recv(pool)).await.unwrap_err().kind(),
                    ErrorKind::TimedOut
                );
                let mut dropped = Box::pin(input.recv(pool));
                assert!(poll_once(dropped.as_mut()).await.is_pending());
                fs::File::from(writer).write_all(b"line\n")?;
                settle().await?;
                drop(dropped);
                assert_eq!(&*input.recv(pool).await?.unwrap(), b"line\n");
                assert!(input.recv(pool).await?.is_none() && is_blocking(io::stdin()));
            }
            Ok(())
        });
    });
}

#[test]
fn a_full_standard_output_holds_up_only_its_sender() {
    in_own_process(|| {
        on_real_backends(async || {
            for (reader, writer) in channels() {
                let (output, all) = (stdout_as(writer), patterned(4 * TOO_MUCH));
                timeout(SHORT, output.send_all(&all)).await.unwrap_err();
                let rest = &all[output.bytes_sent() as usize..];
                let passed = scope("pass").fail_fast(async |s| {
                    s.spawn("send", async move { output.send_all(rest).await });
                    let (reader, mut received) = (PipeReader::from_fd(reader)?, Vec::new());
                    while let Some(buf) = reader.recv(s.pool()).await? {
                        received.extend_from_slice(&buf);
                    }
                    Ok(received)
                });
                assert!(passed.await.unwrap() == all);
            }
            let output = stdout_as(io::pipe().unwrap().1.into());
            assert_eq!(output.send_all("x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        });
    });
}

#[test]
fn the_standard_error_is_written_to_its_own_descriptor() {
    in_own_process(|| {
        with_real_pools(async |pool| {
            let (real, (reader, writer)) =
                (io::stderr().as_fd().try_clone_to_owned()?, io::pipe()?);
            dup2_stderr(writer)?;
            let errors: Stderr = stderr()?;
            dup2_stderr(real)?;
            errors.send_all("oops").await?;
            assert_eq!(errors.bytes_sent(), 4);
            assert_eq!(&*PipeReader::from_fd(reader.into())?.recv(pool).await?.unwrap(), b"oops");
            Ok(())
        });
    });
}

#[test]
fn files_can_stand_in_for_both() {
    in_own_process(|| {
        with_real_pools(async |pool| {
            let (dir, all) = (scratch(), patterned(100_000));
            fs::write(dir.join("in"), &all)?;
            dup2_stdin(fs::File::open(dir.join("in"))?)?;
            let (input, output) = (stdin()?, stdout_as(fs::File::create(dir.join("out"))?.into()));
            while let Some(buf) = input.recv(pool).await? {
                output.send_all(buf).await?;
            }
            assert!(fs::read(dir.join("out"))? == all);
            Ok(())
        });
    });
}

#[test]
fn a_terminal_gives_a_line_and_then_the_end() {
    in_own_process(|| {
        with_real_pools(async |pool| {
            let (mut keyboard, mut terminal) = (0, 0);
            // SAFETY: it writes two new descriptors, and its other arguments may be null.
            let (mut keyboard, terminal) = unsafe {
                assert_eq!(
                    libc::openpty(&mut keyboard, &mut terminal, null_mut(), null(), null()),
                    0
                );
                (fs::File::from_raw_fd(keyboard), OwnedFd::from_raw_fd(terminal))
            };
            dup2_stdin(terminal)?;
            let input = stdin()?;
            keyboard.write_all(b"half a")?;
            timeout(SHORT, input.recv(pool)).await.unwrap_err();
            keyboard.write_all(b" line\n\x04")?;
            assert_eq!(&*input.recv(pool).await?.unwrap(), b"half a line\n");
            assert!(input.recv(pool).await?.is_none());
            Ok(())
        });
    });
}

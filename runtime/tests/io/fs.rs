use nix::sys::stat::Mode;
use ringfence::fs::{self, File, OpenOptions};
use ringfence::observe::stats;
use ringfence::task::yield_now;
use ringfence::time::{sleep, timeout};
use ringfence::{Cancelled, scope};
use ringfence_testkit::*;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::pin::pin;

pub(crate) fn read_write() -> OpenOptions {
    OpenOptions::new().read(true).write(true).create(true)
}

/// How many of this process's descriptors refer to `path`.
fn descriptors_of(path: &Path) -> usize {
    let path = path.canonicalize().unwrap();
    let links = std::fs::read_dir("/proc/self/fd").unwrap().map(|fd| fd?.path().read_link());
    links.flatten().filter(|target| *target == path).count()
}

#[test]
fn what_is_written_at_an_offset_is_on_disk_and_is_read_back() {
    with_real_pools(async |pool| {
        let dir = scratch();
        let file = read_write().open(dir.join("file")).await?;
        let mut buf = pool.alloc().await?;
        assert_eq!(buf.append(b"world"), 5);
        file.write_all_at(buf, 8).await?;
        file.write_all_at("hello", 0).await?;
        file.write_all_at("", 100).await?;
        file.sync_data().await?;
        file.sync_all().await?;
        assert_eq!(std::fs::read(dir.join("file"))?, b"hello\0\0\0world");
        assert_eq!(file.metadata().await?.len(), 13);

        assert_eq!(&*file.read_at(pool, 3).await?.unwrap(), b"lo\0\0\0world");
        assert_eq!(&*file.read_exact_at(pool, 3, 8).await?, b"wor");
        assert!(file.read_exact_at(pool, 0, 50).await?.is_empty());
        assert!(
            file.read_at(pool, 13).await?.is_none() && file.read_at(pool, 1 << 40).await?.is_none()
        );
        let error = file.read_exact_at(pool, 6, 8).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
        file.set_len(2).await?;
        assert_eq!(io::read_to_string(file.into_std()?)?, "he");
        Ok(())
    });
}

#[test]
fn large_transfers_go_in_pieces_and_count_as_one_buffer() {
    with_real_pools(async |pool| {
        let (dir, bytes) = (scratch(), patterned((3 << 20) + 17));
        let file = read_write().open(dir.join("file")).await?;
        file.write_all_at(bytes.clone(), 0).await?;
        assert!(std::fs::read(dir.join("file"))? == bytes);
        let all = file.read_exact_at(pool, bytes.len() - 5, 5).await?;
        assert!(*all == bytes[5..] && pool.held() == 1);
        assert!(*file.read_at(pool, 0).await?.unwrap() == bytes[..pool.buffer_size()]);
        Ok(())
    });
}

#[test]
fn options_create_keep_empty_and_append() {
    with_real_pools(async |_| {
        let dir = scratch();
        let path = &dir.join("file");
        assert_eq!(File::open(path).await.unwrap_err().kind(), ErrorKind::NotFound);
        let new = OpenOptions::new().write(true).create_new(true).mode(0o600);
        new.open(path).await?.write_all_at("one", 0).await?;
        assert_eq!(fs::metadata(path).await?.permissions().mode() & 0o777, 0o600);
        assert_eq!(new.open(path).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
        OpenOptions::new().append(true).open(path).await?.write_all_at("two", 0).await?;
        assert_eq!(std::fs::read(path)?, b"onetwo");
        let error = File::open(path).await?.write_all_at("x", 0).await.unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EBADF));

        std::os::unix::fs::symlink(path, dir.join("link"))?;
        let strict = read_write().custom_flags(libc::O_NOFOLLOW);
        assert_eq!(
            strict.open(dir.join("link")).await.unwrap_err().raw_os_error(),
            Some(libc::ELOOP)
        );
        let emptied = File::create(path).await?;
        assert_eq!(emptied.metadata().await?.len(), 0);
        assert_eq!(nix::fcntl::fcntl(&emptied, nix::fcntl::F_GETFD)?, libc::FD_CLOEXEC);
        Ok(())
    });
}

#[test]
fn names_are_made_renamed_and_removed() {
    with_real_pools(async |pool| {
        let dir = scratch();
        let (old, new) = (dir.join("a/b/old"), dir.join("a/new"));
        fs::create_dir_all(dir.join("a/b")).await?;
        let file = read_write().open(&old).await?;
        file.write_all_at("kept", 0).await?;
        fs::rename(&old, &new).await?;
        File::open(dir.join("a")).await?.sync_all().await?;
        assert!(!old.exists() && fs::metadata(&new).await?.is_file());
        fs::remove_file(&new).await?;
        fs::remove_dir(dir.join("a/b")).await?;
        assert_eq!(std::fs::read_dir(dir.join("a"))?.count(), 0);
        assert_eq!(fs::remove_file(&new).await.unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(&*file.read_at(pool, 0).await?.unwrap(), b"kept");
        Ok(())
    });
}

#[test]
fn bad_input_is_an_error_and_changes_nothing() {
    with_real_pools(async |pool| {
        let dir = scratch();
        let path = dir.join("file");
        let file = read_write().open(&path).await?;
        file.write_all_at("kept", 0).await?;
        let errors = [
            OpenOptions::new().open(&path).await.err(),
            OpenOptions::new().read(true).truncate(true).open(&path).await.err(),
            OpenOptions::new().append(true).truncate(true).open(&path).await.err(),
            File::open(dir.join("a\0b")).await.err(),
            file.write_all_at("x", u64::MAX).await.err(),
            file.write_all_at("x", i64::MAX as u64).await.err(),
            file.read_at(pool, u64::MAX).await.err(),
            file.read_exact_at(pool, usize::MAX, 1).await.err(),
            file.set_len(u64::MAX).await.err(),
        ];
        assert_eq!(errors.map(|error| Some(error?.kind())), [Some(ErrorKind::InvalidInput); 9]);
        let error = File::open(dir.join("")).await?.read_at(pool, 0).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::IsADirectory);
        assert_eq!(std::fs::read(path)?, b"kept");
        Ok(())
    });
}

#[test]
fn a_fifo_is_refused_and_never_holds_up_a_deadline() {
    with_real_pools(async |_| {
        let dir = scratch();
        let fifo = dir.join("fifo");
        nix::unistd::mkfifo(&fifo, Mode::S_IRWXU)?;
        // With no reader, io_uring waits until it is cancelled, and a thread does not wait.
        let error = timeout(SHORT, File::create(&fifo)).await.unwrap_err();
        assert!(error.kind() == ErrorKind::TimedOut || error.raw_os_error() == Some(libc::ENXIO));
        assert_eq!(read_write().open(&fifo).await.unwrap_err().kind(), ErrorKind::NotSeekable);
        assert_eq!((descriptors_of(&fifo), stats().operations), (0, 0));
        Ok(())
    });
}

#[test]
fn an_open_whose_future_is_gone_leaves_no_descriptor() {
    with_real_pools(async |_| {
        let dir = scratch();
        for turns in 0..40 {
            let path = dir.join(&turns.to_string());
            let opening = scope("open").fail_fast(async |_| {
                let mut open = pin!(File::create(&path));
                if poll_once(open.as_mut()).await.is_pending() {
                    for _ in 0..turns {
                        yield_now().await?;
                    }
                    wait_until(|| turns % 4 != 3 || path.exists()).await;
                }
                io::Result::Ok(())
            });
            opening.await?;
            assert!(!path.exists() || descriptors_of(&path) == 0, "after {turns} turns");
        }
        Ok(())
    });
}

#[test]
fn a_dropped_write_has_stopped_for_good_when_its_scope_returns() {
    with_real_pools(async |_| {
        let (dir, bytes) = (scratch(), patterned(3 << 20));
        for turns in 0..6 {
            let path = dir.join(&turns.to_string());
            let writing = scope("write").fail_fast(async |_| {
                let file = File::create(&path).await?;
                let mut write = pin!(file.write_all_at(bytes.clone(), 0));
                assert!(poll_once(write.as_mut()).await.is_pending());
                for _ in 0..turns {
                    yield_now().await?;
                }
                io::Result::Ok(())
            });
            writing.await?;
            // With no descriptor left, nothing can write to it.
            assert_eq!((descriptors_of(&path), stats().operations), (0, 0));
            assert!(bytes.starts_with(&std::fs::read(&path)?));
        }
        Ok(())
    });
}

#[test]
fn a_cancelled_scope_starts_nothing() {
    with_real_pools(async |pool| {
        let dir = scratch();
        let file = read_write().open(dir.join("file")).await?;
        let refused = timeout(SHORT, async {
            sleep(LONG).await.unwrap_err();
            let errors = [
                File::create(dir.join("other")).await.unwrap_err(),
                file.write_all_at("x", 0).await.unwrap_err(),
                file.read_at(pool, 0).await.unwrap_err(),
                file.sync_all().await.unwrap_err(),
                fs::remove_file(dir.join("file")).await.unwrap_err(),
            ];
            assert!(errors.iter().all(|error| Cancelled::from_io(error).is_some()), "{errors:?}");
            io::Result::Ok(())
        });
        assert_eq!(refused.await.unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(!dir.join("other").exists() && std::fs::read(dir.join("file"))?.is_empty());
        Ok(())
    });
}

#[test]
fn a_read_waits_for_room_in_its_pool() {
    with_real_pools(async |_| {
        let dir = scratch();
        std::fs::write(dir.join("file"), "text")?;
        let file = File::open(dir.join("file")).await?;
        let limited = scope("limited").buffer_limit(1).fail_fast(async |s| {
            let first = file.read_at(s.pool(), 0).await?;
            let error = timeout(SHORT, file.read_at(s.pool(), 0)).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            drop(first);
            file.read_exact_at(s.pool(), 4, 0).await.map(drop)
        });
        Ok(limited.await?)
    });
}

#[test]
fn concurrent_appends_are_whole_records() {
    const RECORD: usize = (1 << 20) + 1;
    with_real_pools(async |_| {
        let dir = scratch();
        let path = dir.join("log");
        let opened = OpenOptions::new().append(true).create(true).open(&path).await?;
        let files = &[opened, File::from_std(std::fs::File::options().append(true).open(&path)?)?];
        let appending = scope("append").fail_fast(async |s| {
            for writer in 0..8 {
                s.spawn("writer", files[writer % 2].write_all_at(vec![writer as u8; RECORD], 0));
            }
            Ok(())
        });
        appending.await?;
        let mut records = Vec::from_iter(std::fs::read(&path)?.chunks(RECORD).map(Vec::from));
        records.sort();
        assert!(records == Vec::from_iter((0..8).map(|writer| vec![writer; RECORD])), "torn");
        Ok(())
    });
}

#[test]
fn an_open_waits_for_a_lease_to_be_given_up() {
    in_own_process(|| {
        // SAFETY: ignoring a signal runs no code. This one tells the holder to give the lease up.
        unsafe { libc::signal(libc::SIGIO, libc::SIG_IGN) };
        with_real_pools(async |_| {
            let dir = scratch();
            let path = dir.join("leased");
            std::fs::write(&path, "")?;
            let holder = std::fs::File::open(&path)?;
            let fd = std::os::fd::AsRawFd::as_raw_fd(&holder);
            // SAFETY: both commands take only integers.
            let lease = |command| unsafe { libc::fcntl(fd, command, libc::F_RDLCK) };
            if lease(libc::F_SETLEASE) != 0 {
                skip("this file system has no leases");
                return Ok(());
            }
            let opening = scope("open").fail_fast(async |s| {
                s.spawn("open", File::create(&path));
                wait_until(|| lease(libc::F_GETLEASE) == libc::F_UNLCK).await;
                drop(holder);
                Ok(())
            });
            Ok(opening.await?)
        });
    });
}

#[test]
fn a_call_at_the_limit_on_threads_names_it_and_succeeds_once_there_is_room() {
    use nix::sys::resource::{Resource::RLIMIT_NPROC, getrlimit, setrlimit};
    let test = || {
        let (soft, hard) = getrlimit(RLIMIT_NPROC).unwrap();
        let file = File::from_std(std::fs::File::open("/dev/null").unwrap()).unwrap();
        let sync = async || file.sync_all().await.unwrap_err();
        with_real_backends(|builder| {
            // In a child, which has no worker thread yet, of ours or of the kernel's.
            let child = fork(|| {
                // SAFETY: it takes only an integer. Root is exempt, so it becomes `nobody`.
                unsafe { libc::setuid(65_534) };
                run(&builder, async {
                    setrlimit(RLIMIT_NPROC, 0, hard).unwrap();
                    let error = sync().await;
                    assert_eq!(error.kind(), ErrorKind::WouldBlock, "{error}");
                    assert!(error.to_string().contains("ulimit -u"), "{error}");
                    setrlimit(RLIMIT_NPROC, soft, hard).unwrap();
                    assert_eq!(
                        sync().await.raw_os_error(),
                        Some(libc::EINVAL),
                        "the device's answer"
                    );
                });
            });
            child.join();
        });
    };
    in_own_process(test);
}

#[test]
fn a_file_reads_the_same_whether_all_some_or_none_of_it_is_cached() {
    with_real_pools(async |pool| {
        let (dir, bytes) = (scratch(), patterned((5 << 20) + 17));
        let path = &dir.join("file");
        std::fs::write(path, &bytes)?;
        let file = File::open(path).await?;
        for cached in [8 << 20, 4 << 20, 0] {
            evict(path, cached);
            let across = (4 << 20) - 100;
            let buf = file.read_at(pool, across as u64).await?.unwrap();
            assert!(*buf == bytes[across..][..pool.buffer_size()], "with {cached} bytes cached");
            evict(path, cached);
            assert!(*file.read_exact_at(pool, bytes.len() - 1, 1).await? == bytes[1..]);
            evict(path, cached);
            assert!(fs::read(path).await? == bytes);
        }
        Ok(())
    });
}

#[test]
fn a_loop_of_cached_reads_gives_other_tasks_their_turn() {
    with_real_pools(async |pool| {
        let dir = scratch();
        std::fs::write(dir.join("file"), patterned(1 << 20))?;
        let file = File::open(dir.join("file")).await?;
        for (len, reads) in [(4096, 1000), (1 << 20, 8)] {
            let mut polls = 0;
            let reading = counting_polls(&mut polls, async {
                for _ in 0..reads {
                    file.read_exact_at(pool, len, 0).await?;
                }
                io::Result::Ok(())
            });
            reading.await?;
            assert!(polls >= 7, "{polls} polls for reads of {len} bytes");
        }
        Ok(())
    });
}

#[test]
fn vectored_writes_of_any_shape_land_in_order() {
    with_real_pools(async |_| {
        let (dir, bytes) = (scratch(), patterned((2 << 20) + 5));
        for part in [100, 3000, 700_001, 3 << 20] {
            let file = File::create(dir.join("file")).await?;
            let parts = || bytes.chunks(part).flat_map(|part| [part.to_vec(), Vec::new()]);
            file.write_vectored_at(parts(), 3).await?;
            assert_eq!(file.append_vectored(parts()).await?, bytes.len() as u64 + 3);
            assert!(std::fs::read(dir.join("file"))? == [&[0; 3], &*bytes, &*bytes].concat());
        }
        Ok(())
    });
}

#[test]
fn each_of_many_concurrent_appends_is_told_where_it_landed() {
    with_real_pools(async |pool| {
        let dir = scratch();
        let first = read_write().open(dir.join("log")).await?;
        // It shares its position with the first.
        let duplicate = File::from_std(first.as_fd().try_clone_to_owned()?.into())?;
        let files = &[first, duplicate, read_write().open(dir.join("log")).await?];
        let appending = scope("append").fail_fast(async |s| {
            for writer in 1..=200 {
                s.spawn("writer", async move {
                    let (file, record) = (&files[writer % 3], vec![writer as u8; writer]);
                    let at = file.append(record.clone()).await?;
                    assert_eq!(*file.read_exact_at(pool, writer, at).await?, record);
                    io::Result::Ok(())
                });
            }
            Ok(())
        });
        appending.await?;
        assert_eq!(files[0].append("").await?, 200 * 201 / 2);
        Ok(())
    });
}

#[test]
fn an_append_that_finds_no_room_half_way_is_an_error() {
    use nix::sys::resource::{Resource::RLIMIT_FSIZE, setrlimit};
    in_own_process(|| {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        setrlimit(RLIMIT_FSIZE, 1 << 20, 1 << 20).unwrap();
        with_real_pools(async |_| {
            let dir = scratch();
            let file = File::create(dir.join("log")).await?;
            let error = file.append(vec![1; (1 << 20) + 1]).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::FileTooLarge);
            Ok(())
        });
    });
}

#[test]
fn room_is_allocated_reserved_and_given_back() {
    with_real_pools(async |pool| {
        let dir = scratch();
        let file = read_write().synced_writes(true).open(dir.join("file")).await?;
        assert_ne!(nix::fcntl::fcntl(&file, nix::fcntl::F_GETFL)? & libc::O_DSYNC, 0);
        let sizes = async || file.metadata().await.map(|it| (it.len(), (it.blocks() * 512) >> 20));
        file.reserve(0, 2 << 20).await?;
        assert_eq!(sizes().await?, (0, 2));
        file.allocate(0, 3 << 20).await?;
        file.allocate(9 << 20, 0).await?;
        assert_eq!(sizes().await?, (3 << 20, 3));
        file.write_all_at("gone|kept", (2 << 20) - 4).await?;
        file.punch_hole(0, 2 << 20).await?;
        assert_eq!(sizes().await?, (3 << 20, 1));
        assert_eq!(&*file.read_exact_at(pool, 9, (2 << 20) - 4).await?, b"\0\0\0\0|kept");
        assert_eq!(file.allocate(1, u64::MAX).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        Ok(())
    });
}

#[test]
fn whole_files_are_written_read_and_copied() {
    with_real_pools(async |_| {
        let dir = scratch();
        let (path, other) = (&dir.join("file"), &dir.join("other"));
        for len in [(1 << 20) + 1, 256 << 10, 1, 0] {
            fs::write(path, patterned(len)).await?;
            assert!(fs::read(path).await? == patterned(len));
            fs::set_permissions(path, PermissionsExt::from_mode(0o640)).await?;
            assert_eq!(fs::copy(path, other).await?, len as u64);
            assert!(std::fs::read(other)? == patterned(len));
            assert_eq!(std::fs::metadata(other)?.mode() & 0o777, 0o640);
        }
        fs::write(path, b"\xff").await?;
        assert_eq!(fs::read_to_string(path).await.unwrap_err().kind(), ErrorKind::InvalidData);
        fs::hard_link(path, dir.join("same")).await?;
        for from in [dir.join("same"), dir.join("")] {
            assert_eq!(fs::copy(from, path).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(std::fs::read(path)?, b"\xff");
        // It claims to be empty.
        assert_eq!(
            fs::read_to_string("/proc/version").await?,
            std::fs::read_to_string("/proc/version")?
        );
        Ok(())
    });
}

use crate::fs::read_write;
use ringfence::fs::File;
use ringfence_testkit::*;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};

/// Runs `test` with an empty file that is open for direct I/O, and its block size.
fn with_direct_file(
    test: impl AsyncFn(&File, usize, ringfence::buf::Pool<'_>) -> io::Result<Vec<u8>>,
) {
    with_real_pools(async |pool| {
        let dir = scratch();
        match read_write().direct(true).open(dir.join("file")).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => skip(&error.to_string()),
            file => {
                let file = file?;
                let expected = test(&file, file.direct_alignment().unwrap(), pool).await?;
                assert!(std::fs::read(dir.join("file"))? == expected, "the file's contents");
            }
        }
        Ok(())
    });
}

#[test]
fn a_direct_write_takes_aligned_and_misaligned_memory() {
    with_direct_file(async |file, block, pool| {
        let bytes = patterned((2 << 20) + 4 * block);
        for len in [block, 1 << 20] {
            let mut aligned = pool.alloc_aligned(len).await?;
            assert_eq!((aligned.as_ptr().addr() % 4096, pool.held()), (0, 1));
            assert_eq!(aligned.append(&bytes[..len]), len);
            file.write_all_at(aligned, 0).await?;
        }
        let odd = ringfence::buf::Buf::from(bytes.clone());
        file.write_vectored_at(
            [odd.slice(block..block + 1), odd.slice(block + 1..bytes.len() - block)],
            block as u64,
        )
        .await?;
        assert_eq!(
            file.append(odd.slice(bytes.len() - block..)).await?,
            (bytes.len() - block) as u64
        );
        Ok(bytes)
    });
}

#[test]
fn a_direct_write_off_the_blocks_is_refused_with_the_block_size_and_writes_nothing() {
    with_direct_file(async |file, block, _| {
        file.set_len(1).await?;
        let errors = [
            file.write_all_at(vec![1; (2 << 20) + 1], 0).await.unwrap_err(),
            file.write_all_at(vec![1; block], 1).await.unwrap_err(),
            file.append(vec![1; block]).await.unwrap_err(),
        ];
        for error in errors {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(&format!("multiple of {block} bytes")), "{error}");
        }
        Ok(vec![0])
    });
}

#[test]
fn a_direct_read_of_any_range_is_exact_up_to_an_end_inside_a_block() {
    with_direct_file(async |file, _, pool| {
        let (len, mut random) = ((2 << 20) + 123, fastrand::Rng::with_seed(1));
        let mut bytes = patterned(3 << 20);
        file.write_all_at(bytes.clone(), 0).await?;
        file.set_len(len as u64).await?;
        bytes.truncate(len);
        for at in
            [0, 1, 4096, len - 124, len - 1].into_iter().chain((0..20).map(|_| random.usize(..len)))
        {
            let rest = &bytes[at..];
            let buf = file.read_at(pool, at as u64).await?.unwrap();
            assert!(
                *buf == rest[..rest.len().min(pool.buffer_size())] && pool.held() == 1,
                "at {at}"
            );
            assert!(*file.read_exact_at(pool, rest.len(), at as u64).await? == *rest, "at {at}");
            let error = file.read_exact_at(pool, rest.len() + 1, at as u64).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
        }
        for at in [len, len + 1, 1 << 40] {
            assert!(file.read_at(pool, at as u64).await?.is_none());
        }
        Ok(bytes)
    });
}

/// The kernel must write those back first, which it refuses to do without a thread.
#[test]
fn a_direct_read_sees_what_is_only_in_the_page_cache() {
    with_direct_file(async |file, _, pool| {
        let bytes = patterned(64 * 1024);
        std::fs::write(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()), &bytes)?;
        assert!(*file.read_exact_at(pool, bytes.len(), 0).await? == bytes);
        Ok(bytes)
    });
}

#[test]
fn a_file_system_without_direct_io_says_so() {
    with_real_pools(async |_| {
        let options = ringfence::fs::OpenOptions::new().read(true).direct(true);
        let error = options.open("/proc/version").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        Ok(())
    });
}

#[test]
fn more_direct_calls_at_once_than_there_are_registered_blocks_are_all_exact() {
    with_direct_file(async |file, _, pool| {
        let bytes = patterned(200 * 4096);
        for is_writing in [true, false] {
            let calls = ringfence::scope("calls").fail_fast(async |s| {
                for (page, offset) in bytes.chunks(4096).zip((0..).step_by(4096)) {
                    s.spawn("call", async move {
                        if !is_writing {
                            assert!(*file.read_exact_at(pool, 4096, offset).await? == *page);
                            return Ok(());
                        }
                        let mut aligned = pool.alloc_aligned(4096).await?;
                        assert_eq!(aligned.append(page), 4096);
                        file.write_all_at(aligned, offset).await
                    });
                }
                io::Result::Ok(())
            });
            calls.await?;
        }
        Ok(bytes)
    });
}

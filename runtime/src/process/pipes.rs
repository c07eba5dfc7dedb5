//! Collecting what a child writes.

use crate::buf::Pool;
use crate::error::ScopeError;
use crate::io::PipeReader;
use crate::scope::scope;
use std::io;

/// Reads both to their ends, side by side, so that the child never waits for room in either.
pub(super) async fn read_both(
    stdout: Option<&PipeReader>,
    stderr: Option<&PipeReader>,
    limit: usize,
) -> io::Result<(Vec<u8>, Vec<u8>)> {
    let both = scope("output").fail_fast(async |s| -> io::Result<_> {
        let stderr = s.spawn("stderr", read_to_end(stderr, s.pool(), limit));
        Ok((read_to_end(stdout, s.pool(), limit).await?, stderr.await?))
    });
    both.await.map_err(ScopeError::into_cause)
}

async fn read_to_end(
    pipe: Option<&PipeReader>,
    pool: Pool<'_>,
    limit: usize,
) -> io::Result<Vec<u8>> {
    let mut all = Vec::new();
    while let Some(pipe) = pipe
        && let Some(buf) = pipe.recv(pool).await?
    {
        if buf.len() > limit - all.len() {
            let message = format!(
                "the child wrote more than {limit} bytes: raise `output_limit`, or read its pipe"
            );
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, message));
        }
        all.extend_from_slice(&buf);
    }
    Ok(all)
}

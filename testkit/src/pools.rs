//! Tests whose whole body needs a pool.

use crate::on_real_backends;
use ringfence::buf::Pool;
use ringfence::scope;
use std::io;

/// Runs `test` on each real backend, in a scope with a pool, and fails if it does.
pub fn with_real_pools(test: impl AsyncFn(Pool<'_>) -> io::Result<()>) {
    on_real_backends(async || {
        scope("test").timeout(crate::LONG).fail_fast(async |s| test(s.pool()).await).await.unwrap();
    });
}

//! The file jobs on ringfence, with one task for each operation in flight.

use std::io;

use anyhow::Result;
use lab::files::{self, BLOCK, RECORD, Run, Work};
use ringfence::{Runtime, buf::Pool, fs::File, scope};

fn main() -> Result<()> {
    let runtime = Runtime::new()?;
    files::serve(|job, file, run| {
        let file = &File::from_std(file)?;
        let tasks = scope("job").fail_fast(async |s| {
            for _ in 0..job.depth {
                s.spawn("task", work(job.work, file, run, s.pool()));
            }
            io::Result::Ok(())
        });
        Ok(runtime.block_on(tasks).map_err(io::Error::from)?)
    })
}

async fn work(work: Work, file: &File, run: &Run, pool: Pool<'_>) -> io::Result<()> {
    while let Some(offset) = run.next_offset() {
        match work {
            Work::Read | Work::ReadDirect => {
                files::check(&file.read_exact_at(pool, BLOCK, offset).await?, offset)?;
            }
            Work::WriteAndSync => {
                file.write_all_at(&RECORD, offset).await?;
                file.sync_data().await?;
            }
            Work::AppendAndSync => {
                file.append(&RECORD).await?;
                file.sync_data().await?;
            }
            Work::WriteSynced => file.write_all_at(&RECORD, offset).await?,
        }
    }
    Ok(())
}

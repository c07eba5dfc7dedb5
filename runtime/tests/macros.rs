//! The `main` and `test` attributes.

use ringfence::Cancelled;
use ringfence::time::{now, sleep, timeout};
use std::time::{Duration, Instant};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn main_runs_the_function_and_returns_its_value() {
    #[ringfence::main]
    async fn main() -> Result<u8, Cancelled> {
        sleep(Duration::from_millis(1)).await?;
        Ok(7)
    }
    assert_eq!(main(), Ok(7));
}

#[ringfence::test]
async fn a_test_runs_on_the_real_clock() -> Result<(), Cancelled> {
    let start = Instant::now();
    sleep(Duration::from_millis(2)).await?;
    assert!(start.elapsed() >= Duration::from_millis(2));
    Ok(())
}

/// Named like a variable of the expansion.
#[ringfence::test]
async fn runtime() {
    assert!(ringfence::observe::task_id().is_some());
}

#[ringfence::test(seeds = 0..3)]
async fn seeds_put_a_test_on_the_virtual_clock() -> Result<(), Cancelled> {
    let start = now();
    sleep(HOUR).await?;
    assert_eq!(now() - start, HOUR);
    Ok(())
}

#[ringfence::test(seeds = [5])]
#[should_panic = "the test returned an error"]
async fn an_error_fails_a_simulated_test() -> Result<(), Cancelled> {
    timeout(HOUR, sleep(Duration::MAX)).await
}

//! The attributes.

use ringfence::time::{now, sleep, timeout};
use ringfence::{Cancelled, Scope, scope};
use std::io;
use std::rc::Rc;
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

#[test]
fn main_joins_the_children_of_its_scope_and_returns_their_failure() {
    #[ringfence::main(tokio)]
    async fn main(s: &Scope<io::Error>) -> io::Result<()> {
        s.spawn("child", async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            Err::<(), _>(io::ErrorKind::NotFound.into())
        });
        Ok(())
    }
    assert_eq!(main().unwrap_err().kind(), io::ErrorKind::NotFound);
}

#[ringfence::test(tokio)]
async fn a_test_can_host_tokio() {
    assert_eq!(tokio::spawn(async { 7 }).await.unwrap(), 7);
}

#[ringfence::test(seeds = 0..3)]
async fn a_simulated_test_can_take_a_scope(
    scope: &Scope<'_, '_, Cancelled>,
) -> Result<(), Cancelled> {
    let start = now();
    scope.spawn("nap", sleep(HOUR)).await?;
    assert_eq!(now() - start, HOUR);
    Ok(())
}

#[ringfence::test]
async fn local_makes_a_function_that_opens_a_scope_send() {
    #[ringfence::local]
    async fn parse(
        text: &str,
        mut sum: u8,
    ) -> Result<Box<dyn ToString>, Box<dyn std::error::Error>> {
        let part = Rc::new(text.parse::<u8>()?);
        sum +=
            scope("sum").fail_fast(async |_| sleep(Duration::ZERO).await.map(|()| *part)).await?;
        Ok(Box::new(sum))
    }
    #[ringfence::local]
    async fn opaque() -> Option<impl ToString> {
        sleep(Duration::ZERO).await.ok().map(|()| 7)
    }
    fn send<F: Send>(future: F) -> F {
        future
    }
    assert_eq!(send(parse("3", 4)).await.unwrap().to_string(), "7");
    assert_eq!(send(opaque()).await.unwrap().to_string(), "7");
}

//! Talking to journals, and remembering what they have promised.

use axum::body::Body;
use axum::http::{Method, Request};
use ringfence::scope;
use ringfence::time::{sleep, timeout};
use ringfence_net::http::Client;
use ringfence_testkit::LONG;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

pub(crate) const PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct Caller {
    client: Client,
    /// Each record that was acknowledged, by its number.
    pub(crate) promised: RefCell<BTreeMap<usize, Vec<u8>>>,
}

pub(crate) async fn with_caller(test: impl AsyncFnOnce(&Caller)) {
    let test = scope("caller").fail_fast(async |s| {
        let client = Client::builder().build(&s.spawner());
        test(&Caller { client, promised: RefCell::default() }).await;
        io::Result::Ok(())
    });
    test.await.unwrap();
}

impl Caller {
    /// The status and the body of the answer.
    pub(crate) async fn call(
        &self,
        method: Method,
        url: String,
        body: impl Into<Body>,
    ) -> io::Result<(u16, Vec<u8>)> {
        let request = Request::builder().method(method).uri(url).body(body.into()).unwrap();
        let (head, body) = self.client.send(request).await?.into_parts();
        Ok((head.status.as_u16(), body.bytes(2 << 20).await?.into()))
    }

    /// The record's number, or else the status and the text of the refusal.
    pub(crate) async fn append(&self, journal: &str, record: Vec<u8>) -> Result<usize, String> {
        let answer = self.call(Method::POST, format!("http://{journal}/records"), record.clone());
        let (status, text) = answer.await.map_err(|error| error.to_string())?;
        let text = String::from_utf8(text).unwrap();
        if status != 200 {
            return Err(format!("{status} {text}"));
        }
        let number = text.trim_end().parse().unwrap();
        let earlier = self.promised.borrow_mut().insert(number, record);
        assert!(earlier.is_none(), "record {number} is lost: its number was given out again");
        Ok(number)
    }

    /// Waits until the journal answers. `None` if it has no such record, or stays down.
    pub(crate) async fn read(&self, journal: &str, number: usize) -> Option<Vec<u8>> {
        // In the simulator, a journal that cannot start is started again many times a second.
        let patience = if ringfence::is_simulated() { 40 * PAUSE } else { LONG };
        let ask = async {
            loop {
                let url = format!("http://{journal}/records/{number}");
                match self.call(Method::GET, url, ()).await {
                    Ok((status, record)) => {
                        return io::Result::Ok((status == 200).then_some(record));
                    }
                    Err(_) => sleep(PAUSE).await?,
                }
            }
        };
        timeout(patience, ask).await.ok()?
    }

    /// Checks that each record that was promised, from number `first` on, is in one of `journals`.
    pub(crate) async fn check(&self, journals: &[&str], first: usize) {
        let promised = self.promised.borrow_mut().clone().split_off(&first);
        'records: for (number, record) in promised {
            for journal in journals {
                if let Some(found) = self.read(journal, number).await {
                    assert!(found == record, "record {number} is lost: {journal} has another");
                    continue 'records;
                }
            }
            panic!("record {number} is lost: it is not on {journals:?}");
        }
    }

    /// Waits until a follower has caught up with what was promised.
    pub(crate) async fn await_copy(&self, follower: &str) {
        let (number, record) = self.promised.borrow().clone().pop_last().unwrap();
        for _ in 0..600 {
            match self.read(follower, number).await {
                Some(found) => return assert!(found == record, "{follower} has another {number}"),
                None => sleep(PAUSE).await.unwrap(),
            }
        }
        panic!("{follower} does not catch up with record {number}");
    }
}

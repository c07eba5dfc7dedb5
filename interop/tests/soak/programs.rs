//! curl and h2load as clients.

use crate::ledger::Ledger;
use crate::service::Target;
use crate::{MEDIUM, SMALL};
use ringfence_testkit::{output_of, patterned, scratch};
use std::fs;

#[derive(Clone, Copy)]
pub(crate) enum Version {
    Http1,
    Http2,
}

/// Uploads and downloads, several at a time where the version allows it, and checks every byte.
pub(crate) fn curl(target: &Target, ledger: &Ledger, version: Version, count: usize) {
    // curl 7.88 cannot reuse a connection that speaks HTTP/2 without TLS, so each takes a process.
    let is_one_by_one = matches!(version, Version::Http2) && target.tls.is_none();
    let (dir, ids) = (scratch(), ledger.new_ids(if is_one_by_one { count.min(10) } else { count }));
    fs::write(dir.join("upload"), patterned(MEDIUM)).unwrap();
    let (root, url) = (dir.join("").display().to_string(), target.url());
    let trust =
        target.tls.as_ref().map_or(String::new(), |it| format!("--cacert {}", it.0.display()));
    let options = format!("-qsS --noproxy * -m 60 {trust} --data-binary @{root}upload -o {root}#1");
    let run = |version: &str, first: usize, last: usize| {
        let format = "-w %{http_code}:%header{x-id},";
        output_of(&format!("curl {options} {version} {format} {url}/[{first}-{last}]/{MEDIUM}"))
    };
    let printed = match version {
        Version::Http1 => run("--http1.1 --parallel --parallel-max 4", ids.start, ids.end - 1),
        Version::Http2 if !is_one_by_one => run("--http2 --parallel", ids.start, ids.end - 1),
        Version::Http2 => ids.clone().map(|id| run("--http2-prior-knowledge", id, id)).collect(),
    };
    for id in ids {
        assert!(printed.contains(&format!("200:{id},")), "{id}: {printed}");
        assert!(fs::read(dir.join(&id.to_string())).unwrap() == patterned(MEDIUM), "{id}");
        ledger.note(id, |tally| tally.answered += 1);
    }
}

/// Every request must succeed.
pub(crate) fn h2load(target: &Target, ledger: &Ledger, version: Version, count: usize) {
    let options = match version {
        Version::Http1 => "--h1 -c 16",
        Version::Http2 => "-c 4 -m 16",
    };
    let (succeeded, report) = run_h2load(target, ledger, &format!("{options} -n {count}"));
    assert_eq!(succeeded, count, "{report}");
}

/// Asks over HTTP/2 until the server stops. The audit finds any request that was carried out and not answered.
pub(crate) fn h2load_until_stopped(target: &Target, ledger: &Ledger) {
    let (_, report) = run_h2load(target, ledger, "-c 2 -m 8 -n 1000000");
    assert!(target.is_stopping(), "{report}");
}

/// Gives the count of whole answers, and h2load's report.
fn run_h2load(target: &Target, ledger: &Ledger, options: &str) -> (usize, String) {
    let id = ledger.new_ids(1).start;
    let report = output_of(&format!("h2load -N 60 {options} {}/{id}/{SMALL}", target.url()));
    let before = |label: &str| -> usize {
        let (start, _) = report.split_once(label).expect(&report);
        start.rsplit([' ', '(']).next().unwrap().parse().expect(&report)
    };
    let (succeeded, started) = (before(" succeeded"), before(" started"));
    assert_eq!((before(" 2xx"), before(") data")), (succeeded, succeeded * SMALL), "{report}");
    ledger.note(id, |tally| (tally.answered, tally.turned_away) = (succeeded, started - succeeded));
    (succeeded, report)
}

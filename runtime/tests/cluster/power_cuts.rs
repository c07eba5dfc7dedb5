//! What a disk keeps, and how it fails.

use crate::*;
use ringfence::fs::{self, File, OpenOptions};
use ringfence::sim::Disk;
use ringfence::time::now;
use std::sync::atomic::{AtomicBool, Ordering};

/// Runs `before` on a host, stops that with `stop`, and returns what `path` then holds.
async fn after(
    stop: fn(Host),
    path: &'static str,
    before: impl AsyncFn() -> io::Result<()> + Send + Sync + 'static,
) -> Option<Vec<u8>> {
    let ([log, theirs], has_run) = (Log::new(), AtomicBool::new(false));
    let host = sim::host("a").start(async move || {
        if !has_run.swap(true, Ordering::Relaxed) {
            return before().await;
        }
        theirs.push(fs::read(path).await.ok());
        Ok(())
    });
    host.wait().await.unwrap();
    stop(host);
    host.restart();
    host.wait().await.unwrap();
    log.take().remove(0)
}

async fn durable_file(path: &str, contents: &'static str) -> io::Result<File> {
    let file = File::create(path).await?;
    file.write_all_at(contents, 0).await?;
    file.sync_data().await?;
    fs::sync_dir("/").await.map(|()| file)
}

fn texts(seen: Vec<Option<Vec<u8>>>) -> Vec<String> {
    let text = |it: Option<_>| it.map_or("missing".into(), |it| String::from_utf8(it).unwrap());
    seen.into_iter().map(text).collect()
}

#[test]
fn a_power_cut_keeps_what_was_synced_and_loses_keeps_or_tears_the_rest() {
    let append = async || durable_file("/f", "old").await?.append("new").await.map(drop);
    let seen = texts(outcomes(async || after(Host::crash, "/f", append).await));
    assert!(seen.iter().all(|text| text.starts_with("old")), "{seen:?}");
    for text in ["old", "oldnew", "oldn", "old\0\0\0"] {
        assert!(seen.contains(&text.into()), "{seen:?}");
    }
    assert_eq!(texts(outcomes(async || after(Host::kill, "/f", append).await)), ["oldnew"]);
}

#[test]
fn sectors_are_whole_and_reach_the_disk_in_any_order() {
    let overwrite = async || {
        let file = durable_file("/f", "").await?;
        file.set_len(1024).await?;
        file.sync_all().await?;
        file.write_all_at(vec![1; 1024], 0).await
    };
    let seen = outcomes(async || {
        let bytes = after(Host::crash, "/f", overwrite).await.unwrap();
        // A short write may have filled only the start of a sector, but never only its end.
        assert!(bytes.chunks(512).all(|sector| sector.is_sorted_by(|a, b| a >= b)));
        [bytes[0], bytes[512]]
    });
    assert_eq!(seen, [[0, 0], [0, 1], [1, 0], [1, 1]]);
}

#[test]
fn a_new_name_needs_the_sync_of_its_own_directory() {
    let seen = |synced: &'static [&str]| {
        texts(outcomes(async || {
            let create = async move || {
                fs::create_dir("/d").await?;
                let file = File::create("/d/f").await?;
                file.write_all_at("kept", 0).await?;
                file.sync_all().await?;
                for directory in synced {
                    fs::sync_dir(directory).await?;
                }
                Ok(())
            };
            after(Host::crash, "/d/f", create).await
        }))
    };
    assert_eq!([seen(&["/"]), seen(&["/d"])], [["missing", "kept"]; 2]);
    assert_eq!(seen(&["/d", "/"]), ["kept"]);
}

#[test]
fn a_rename_is_one_step_but_does_not_sync_the_contents() {
    let seen = |syncs: bool| {
        texts(outcomes(async || {
            let replace = async move || {
                durable_file("/f", "old").await?;
                let draft = OpenOptions::new().write(true).create(true).synced_writes(syncs);
                draft.open("/tmp/draft").await?.write_all_at("new", 0).await?;
                fs::rename("/tmp/draft", "/f").await
            };
            after(Host::crash, "/f", replace).await
        }))
    };
    assert_eq!(seen(true), ["new", "old"]);
    assert!(seen(false).contains(&String::new()));
}

#[test]
fn a_sync_does_not_cover_a_write_that_comes_while_it_runs() {
    let race = async || {
        let file = durable_file("/f", "old").await?;
        sim::this_host().set_disk(Disk::new().sync_latency(HOUR..=HOUR));
        let both = scope("both").fail_fast(async |s| {
            s.spawn("sync", file.sync_data());
            sleep(SECOND).await?;
            file.append("new").await.map(drop)
        });
        Ok(both.await?)
    };
    assert!(texts(outcomes(async || after(Host::crash, "/f", race).await)).contains(&"old".into()));
}

#[test]
fn what_a_failed_sync_missed_is_lost_unless_it_is_written_again() {
    let seen = |rewrites: bool| {
        texts(outcomes(async || {
            let retry = async move || {
                let file = durable_file("/f", "old").await?;
                file.write_all_at("new", 0).await?;
                sim::this_host().set_disk(Disk::new().sync_errors(1.0));
                assert_eq!(file.sync_data().await.unwrap_err().raw_os_error(), Some(libc::EIO));
                sim::this_host().set_disk(Disk::new());
                assert_eq!(fs::read("/f").await?, b"new");
                if rewrites {
                    file.write_all_at("new", 0).await?;
                }
                file.sync_data().await
            };
            after(Host::crash, "/f", retry).await
        }))
    };
    assert!(seen(false).contains(&"old".into()));
    assert_eq!(seen(true), ["new"]);
}

#[test]
fn a_disk_can_be_full_failing_and_slow() {
    sim::run(0..8, async || {
        sim::this_host().set_disk(Disk::new().capacity(2048));
        let (kept, other) =
            (File::create("/kept").await.unwrap(), File::create("/b").await.unwrap());
        kept.reserve(0, 1024).await.unwrap();
        assert_eq!(kind(other.append(vec![1; 1500]).await), Some(ErrorKind::StorageFull));
        assert_eq!(other.metadata().await.unwrap().len(), 1024);
        kept.append(vec![1; 1024]).await.unwrap();
        fs::remove_file("/b").await.unwrap();
        assert_eq!(kind(kept.append("x").await), Some(ErrorKind::StorageFull));
        drop(other);
        kept.append("x").await.unwrap();

        sim::this_host().set_disk(Disk::new().write_errors(1.0).latency(HOUR..=HOUR));
        let start = now();
        assert_eq!(kept.append("x").await.unwrap_err().raw_os_error(), Some(libc::EIO));
        assert_eq!((now() - start).as_secs(), 3600);
    });
}

#[test]
fn a_lock_ends_with_its_program() {
    sim::run(0..4, async || {
        let host = sim::host("a").start(async || {
            let file = File::create("/lock").await?;
            file.try_lock().await?;
            Ok(sleep(HOUR).await?)
        });
        sleep(SECOND).await.unwrap();
        host.kill();
        host.restart();
        host.wait().await.unwrap();
    });
}

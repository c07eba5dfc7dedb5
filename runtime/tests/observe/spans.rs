use crate::ms;
use ringfence::observe::{Observer, TraceId};
use ringfence::remote::run_on;
use ringfence::time::{sleep, timeout};
use ringfence::{Cancelled, Cores, Runtime, core_index, scope};
use ringfence_testkit::LONG;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, Once};
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Registry};

type Fields = BTreeMap<&'static str, String>;

/// For each event, the fields of the spans around it, outermost first.
static EVENTS: Mutex<Vec<Vec<Fields>>> = Mutex::new(Vec::new());

struct Recorder;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, cx: Context<'_, S>) {
        let mut fields = Fields::new();
        attributes.record(&mut |field: &Field, value: &dyn Debug| {
            drop(fields.insert(field.name(), format!("{value:?}").replace('"', "")))
        });
        assert!(fields.get("name").is_none_or(|name| name != "upsets the subscriber"));
        cx.span(id).unwrap().extensions_mut().insert(fields);
    }

    fn on_event(&self, event: &Event<'_>, cx: Context<'_, S>) {
        let spans = cx.event_scope(event).unwrap().from_root();
        EVENTS
            .lock()
            .unwrap()
            .push(spans.map(|span| span.extensions().get::<Fields>().unwrap().clone()).collect());
    }
}

fn install_recorder() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        tracing::subscriber::set_global_default(Registry::default().with(Recorder)).unwrap()
    });
}

/// Runs `work`, and returns the names around its one event, having checked that the ids link them.
fn path_of_event(trace: TraceId, work: impl FnOnce()) -> Vec<String> {
    install_recorder();
    work();
    let in_trace = |span: &Fields| span.get("trace_id") == Some(&trace.to_string());
    let spans = EVENTS
        .lock()
        .unwrap()
        .iter()
        .find(|spans| spans.last().is_some_and(in_trace))
        .unwrap()
        .clone();
    assert!(spans.windows(2).all(|pair| pair[1]["parent_id"] == pair[0]["task_id"]), "{spans:?}");
    spans.into_iter().skip_while(|span| !in_trace(span)).map(|span| span["name"].clone()).collect()
}

#[test]
fn spans_follow_children_and_their_ids_rebuild_the_tree() {
    let trace = TraceId::new(1).unwrap();
    let query = scope("query").fail_fast(async |s| {
        s.spawn("sibling", sleep(ms(5)));
        s.spawn("row", async { sleep(ms(1)).await.map(|()| tracing::info!("found")) }).await
    });
    let page = scope("page").trace(trace).fail_fast(async |s| -> Result<_, Cancelled> {
        s.spawn("orders", timeout(LONG, async { query.await.map_err(|error| error.into_cause()) }))
            .await
    });
    let path = path_of_event(trace, || {
        Runtime::builder().simulate(1).build().unwrap().block_on(page).unwrap()
    });
    assert_eq!(path, ["page", "orders", "query", "row"]);
}

#[test]
fn spans_and_the_tree_follow_a_child_to_another_core() {
    let (trace, observer) = (TraceId::new(2).unwrap(), Observer::builder().timeline(100).build());
    let cores = Cores::new().count(2).pin(false).runtime(Runtime::builder().observer(&observer));
    let path = path_of_event(trace, || {
        let run = cores.run(async |_| -> io::Result<()> {
            let page = scope("page").trace(trace).fail_fast(async |_| {
                let shard = run_on(1, "shard", async |_| {
                    tracing::info!("found");
                    io::Result::Ok(())
                });
                timeout(LONG, shard).await.map_err(io::Error::from)
            });
            if core_index() == Some(0) { Ok(page.await?) } else { Ok(()) }
        });
        run.unwrap();
    });
    assert_eq!(path, ["page", "shard"]);

    let lifetimes = observer.timeline().lifetimes;
    let [page, shard] =
        ["page", "shard"].map(|name| lifetimes.iter().find(|life| life.name == name).unwrap());
    assert_eq!(
        (page.core, shard.core, shard.parent, shard.trace),
        (0, 1, Some(page.id), Some(trace))
    );
}

#[test]
fn a_child_is_run_and_joined_though_the_subscriber_panics_at_its_spawn() {
    install_recorder();
    let ran = std::cell::Cell::new(false);
    let parent = scope("parent").fail_fast(async |s| {
        let child = async { sleep(ms(1)).await.map(|()| ran.set(true)) };
        let spawn = AssertUnwindSafe(|| drop(s.spawn("upsets the subscriber", child)));
        Ok(catch_unwind(spawn).is_err())
    });
    let panicked = Runtime::builder().simulate(1).build().unwrap().block_on(parent).unwrap();
    assert!(panicked && ran.get());
}

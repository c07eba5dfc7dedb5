use crate::{ms, simulate};
use ringfence::observe::Observer;
use ringfence::time::sleep;
use ringfence::{scope, shield};

fn page(observer: &Observer) {
    let page = scope("page").timeout(ms(20)).fail_fast(async |s| {
        s.spawn("profile", sleep(ms(10)));
        s.spawn("orders", shield("flush", ms(100), sleep(ms(38))));
        sleep(ms(1000)).await
    });
    simulate(observer, page).unwrap_err();
}

#[test]
fn shows_where_the_cancel_landed_and_when_each_had_stopped() {
    let observer = Observer::builder().timeline(100).build();
    page(&observer);
    let expected = "\
page       ====================x------------------|  38.0 ms, cancelled at 20.0 ms (deadline)
  profile  ===========|                              10.0 ms
  orders   ====================x------------------|  38.0 ms, cancelled at 20.0 ms (deadline)
    flush  =======================================|  38.0 ms
";
    assert_eq!(observer.timeline().to_string(), expected);

    let json: serde_json::Value = serde_json::from_str(&observer.timeline().to_json()).unwrap();
    let slices = json["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let slices: Vec<_> = slices
        .map(|slice| {
            (
                slice["name"].as_str().unwrap(),
                slice["ts"].as_f64().unwrap(),
                slice["dur"].as_f64().unwrap(),
            )
        })
        .collect();
    assert_eq!(
        slices[..3],
        [("page", 0.0, 38_000.0), ("stopping", 20_000.0, 18_000.0), ("profile", 0.0, 10_000.0)]
    );
}

#[test]
fn keeps_only_the_last_and_nothing_unless_asked() {
    let (small, off) = (Observer::builder().timeline(2).build(), Observer::new());
    page(&small);
    page(&off);
    let timeline = small.timeline();
    assert_eq!(
        timeline.lifetimes.iter().map(|life| life.name).collect::<Vec<_>>(),
        ["orders", "page"]
    );
    assert_eq!((timeline.overwritten, off.timeline().lifetimes.len()), (2, 0));
}

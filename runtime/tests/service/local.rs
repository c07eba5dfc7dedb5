use ringfence::Local;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::thread;

#[test]
fn a_local_comes_back_from_another_thread_whole() {
    let value = Rc::new(7);
    let local = Local::new(value.clone());
    let local = thread::spawn(move || local).join().unwrap();
    assert_eq!(**local.clone(), 7);
    assert_eq!(*Local::into_inner(local), 7);
    assert_eq!(Rc::strong_count(&value), 1);
}

#[test]
fn every_use_on_another_thread_panics_and_the_value_is_not_dropped_there() {
    type Wrapped = Local<std::future::Ready<Rc<()>>>;
    let uses: [fn(Wrapped); 5] = [
        |local| _ = &*local,
        |mut local| _ = &mut *local,
        |local| drop(local.clone()),
        |local| drop(Local::into_inner(local)),
        |local| _ = std::pin::pin!(local).poll(&mut Context::from_waker(Waker::noop())),
    ];
    for misuse in uses {
        let value = Rc::new(());
        let local = Local::new(std::future::ready(value.clone()));
        assert!(thread::spawn(move || misuse(local)).join().is_err());
        assert_eq!(Rc::strong_count(&value), 2);
    }
}

//! Asserting which types may cross threads.

/// Whether a type has a trait. An inherent constant hides the trait's only where its bound holds.
#[macro_export]
macro_rules! has {
    ($type:ty: $bound:path) => {{
        struct Probe<T>(T);
        #[allow(dead_code)]
        trait Otherwise {
            const HAS: bool = false;
        }
        impl<T> Otherwise for Probe<T> {}
        #[allow(dead_code)]
        impl<T: $bound> Probe<T> {
            const HAS: bool = true;
        }
        Probe::<$type>::HAS
    }};
}

/// Asserts that each type is both `Send` and `Sync`, or neither.
#[macro_export]
macro_rules! assert_travels {
    ($travels:literal: $($type:ty),+) => {$(
        let found = [$crate::has!($type: Send), $crate::has!($type: Sync)];
        assert_eq!(found, [$travels; 2], stringify!($type));
    )+};
}

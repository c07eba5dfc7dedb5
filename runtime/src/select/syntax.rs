//! The macro.

/// Waits for the first of several futures, and runs its handler. The others are cancelled and
/// joined first, so their cleanup runs.
///
/// ```text
/// select! {
///     biased;                                       (optional)
///     pattern = future => handler,
///     pattern = future, if condition => handler,
///     pattern = future => handler, late pattern => handler,
/// }
/// ```
///
/// It gives `Ok` with the value of the winner's handler. That runs in the caller's own code, so
/// it can `break`, `return` and use `?`. Patterns must always match.
///
/// ```
/// use ringfence::{Cancelled, Runtime, select, sync::channel, time::interval};
/// use std::time::Duration;
///
/// let (sender, numbers) = channel(8);
/// (1..=3).try_for_each(|number| sender.try_send(number))?;
/// drop(sender);
///
/// let mut ticks = interval(Duration::from_secs(60))?;
/// let total = Runtime::new()?.block_on(async {
///     let mut total = 0;
///     loop {
///         select! {
///             number = numbers.recv() => match number? {
///                 Some(number) => total += number,
///                 None => return Ok::<_, Cancelled>(total),
///             },
///             _ = ticks.tick() => println!("{total} so far"),
///         }?;
///     }
/// })?;
/// assert_eq!(total, 6);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # The losers
/// - A receive leaves its bytes, its connection or its message queued, a lock is not taken, and a
///   task keeps its value unless there is a `late` handler.
/// - A loser that cannot be stopped, such as a disk write, may finish all the same. Its `late`
///   handler then gets its output, before the winner's handler runs. It may await, but cannot
///   `break`, use `?` or return from the caller.
/// - A failure of a loser's scopes or shields is [reported](crate::Report).
/// - An arm that only borrows its work keeps running: `&mut future`, `future.as_mut()` or
///   `stream.next()`. The next `select!` goes on with it.
/// - An arm that waits only for futures from other libraries is dropped.
///
/// Of arms that are ready together, chance picks one, and in the simulator the seed does. With
/// `biased;` it is the first. An arm whose `condition` is false is left out, and its future is not made.
///
/// # Cancellation
/// It fails with [`Cancelled`](crate::Cancelled), and no arm wins: all are losers. A future passed by
/// `&mut` is cancelled with its caller, so it is run to its end too, and must not be polled again.
///
/// # Panics
/// If every arm is left out. An arm's panic resumes here, after the others have been joined.
#[macro_export]
macro_rules! select {
    (biased; $($arms:tt)+) => { $crate::__select!(@arm (true) [] $($arms)+) };
    ($($arms:tt)+) => { $crate::__select!(@arm (false) [] $($arms)+) };
}

/// Parses one arm after another into `[..]`, and then expands them all.
#[doc(hidden)]
#[macro_export]
macro_rules! __select {
    (@arm $biased:tt $done:tt $pattern:pat = $future:expr $(, if $condition:expr)? => $($rest:tt)+) => {
        // Each expansion's `slot` is a variable of its own.
        $crate::__select!(@handler late ($biased $done slot ($pattern) ($future) ($($condition)?)) $($rest)+)
    };

    // Parses a handler as `match` would, and goes on with the rule `$next`.
    (@handler $next:ident $state:tt $handler:block, $($rest:tt)*) => {
        $crate::__select!(@$next $state ($handler) $($rest)*)
    };
    (@handler $next:ident $state:tt $handler:block $($rest:tt)*) => {
        $crate::__select!(@$next $state ($handler) $($rest)*)
    };
    (@handler $next:ident $state:tt $handler:expr $(, $($rest:tt)*)?) => {
        $crate::__select!(@$next $state ($handler) $($($rest)*)?)
    };

    (@late ($($state:tt)*) $handler:tt late $pattern:pat => $($rest:tt)+) => {
        $crate::__select!(@handler end ($($state)* $handler ($pattern)) $($rest)+)
    };
    (@late ($biased:tt [$($done:tt)*] $($arm:tt)*) $handler:tt $($rest:tt)*) => {
        $crate::__select!(@arm $biased [$($done)* ($($arm)* $handler)] $($rest)*)
    };
    (@end ($biased:tt [$($done:tt)*] $($arm:tt)*) $handler:tt $($rest:tt)*) => {
        $crate::__select!(@arm $biased [$($done)* ($($arm)* $handler)] $($rest)*)
    };

    (@has) => { false };
    (@has $late:pat) => { true };

    (@arm ($biased:expr) [$((
        $slot:ident ($pattern:pat) ($future:expr) ($($condition:expr)?) ($handler:expr)
        $(($late:pat) ($late_handler:expr))?
    ))+]) => {{
        $(let $slot = $crate::select::Slot::new($crate::__select!(@has $($late)?));)+
        let selected = {
            #[allow(unused_imports)]
            use $crate::select::{IsOwned as _, IsReference as _};
            $(let mut $slot = ::core::pin::pin!({
                let future = match true $(&& $condition)? {
                    true => ::core::option::Option::Some(::core::future::IntoFuture::into_future($future)),
                    false => ::core::option::Option::None,
                };
                $crate::select::Arm::new((&$crate::select::TypeOf::new(&future)).arm_kind(), future, &$slot)
            });)+
            $crate::select::run(&mut [$($slot.as_mut()),+], $biased).await
        };
        $($(if let ::core::option::Option::Some(output) = $slot.take_late() {
            // In a block of its own, which it cannot leave ahead of the winner's handler.
            let () = async {
                let $late = { output };
                $late_handler;
            }
            .await;
        })?)+
        $(let $slot = $slot.into_won();)+
        match selected {
            ::core::result::Result::Err(cancelled) => ::core::result::Result::Err(cancelled),
            #[allow(unreachable_code)]
            ::core::result::Result::Ok(()) => ::core::result::Result::Ok(
                $(if let ::core::option::Option::Some(output) = $slot {
                    let $pattern = output;
                    $handler
                } else)+ {
                    ::core::unreachable!("an arm has won")
                }
            ),
        }
    }};
}

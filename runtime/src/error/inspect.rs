//! Looking into a scope's error, whose type need not implement any trait.
//!
//! Only the common types are known here. Of any other, a report gives the type's name.

use super::{Cancelled, ScopeError};
use std::any::type_name;
use std::error::Error;
use std::{io, ptr};

/// The error as a source of another, if its type is known.
pub(super) fn as_source<E: 'static>(error: &E) -> Option<&(dyn Error + 'static)> {
    // SAFETY: `E` is `'static` indeed.
    unsafe { as_error(error) }
}

/// The error's message, with its causes if it prints those.
pub(crate) fn describe<E>(error: &E) -> String {
    // SAFETY: all three are only printed.
    let (known, owned, borrowed) =
        unsafe { (as_error(error), cast::<E, String>(error), cast::<E, &str>(error)) };
    match (known, owned.map(String::as_str).or(borrowed.copied())) {
        (Some(error), _) => format!("{error:#}"),
        (_, Some(text)) => text.to_owned(),
        _ => format!("an error of type {}", type_name::<E>()),
    }
}

/// Whether the error is known to be `cancelled`, with nothing added.
pub(crate) fn is_only<E>(error: &E, cancelled: Cancelled) -> bool {
    // SAFETY: it is only downcast, to types that have no lifetime.
    let Some(error) = (unsafe { as_error(error) }) else { return false };
    let inside = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    inside.map_or(error, |inside| inside).downcast_ref() == Some(&cancelled)
}

/// # Safety
/// As for [`cast`].
unsafe fn as_error<E>(error: &E) -> Option<&(dyn Error + 'static)> {
    macro_rules! view {
        ($type:ty, $view:expr) => {
            // SAFETY: the caller's promise.
            if let Some(known) = unsafe { cast::<E, $type>(error) } {
                let view: fn(&$type) -> &(dyn Error + 'static) = $view;
                return Some(view(known));
            }
        };
    }
    view!(io::Error, |error| error);
    view!(Cancelled, |error| error);
    view!(ScopeError<io::Error>, |error| error);
    view!(anyhow::Error, |error| &**error);
    view!(Box<dyn Error>, |error| &**error);
    view!(Box<dyn Error + Send>, |error| &**error);
    view!(Box<dyn Error + Send + Sync>, |error| &**error);
    None
}

/// The value as a `T`, if that is its type apart from lifetimes.
///
/// # Safety
/// The result may claim `'static` for what is only borrowed. The caller must not keep a part of it
/// beyond the borrow, downcast it to a type with a lifetime, or pass it to code that might.
unsafe fn cast<E, T: 'static>(value: &E) -> Option<&T> {
    // SAFETY: types that differ only in lifetimes have one layout.
    (typeid::of::<E>() == typeid::of::<T>()).then(|| unsafe { &*ptr::from_ref(value).cast() })
}

//! Recognising a [`FileBody`] in a response, so that the server can send the file in its stead.
//!
//! That is right only if the response has the very body that was made. A middleware that has wrapped
//! it may count, delay or change any of its bytes.

use super::{Extent, FileBody};
use hyper::Response;
use hyper::body::Body;
use std::any::Any;

/// Up to this length it costs less to copy a body, and send it along with its head.
const SMALL: u64 = 16 * 1024;

/// The bytes of the response's body, if that is a file's and is worth sending by itself.
#[inline]
pub(crate) fn extent_of(response: &Response<impl Body + 'static>) -> Option<Extent> {
    response.body().size_hint().exact().filter(|&len| len > SMALL)?;
    let body: &dyn Any = response.body();
    #[cfg(feature = "axum")]
    if let Some(body) = body.downcast_ref() {
        return response.extensions().get::<in_axum::Boxed>()?.extent_if_it_is(body);
    }
    body.downcast_ref().map(|body: &FileBody| Extent::clone(&body.rest))
}

#[cfg(feature = "axum")]
mod in_axum {
    use super::{Extent, FileBody};
    use axum::body::Body;
    use axum::response::{IntoResponse, Response};
    use std::sync::{Arc, Weak};

    /// The extension that says which box holds a response's [`FileBody`]. axum has no downcast.
    #[derive(Clone)]
    pub(super) struct Boxed {
        identity: [usize; 2],
        /// While it is alive, so is the box, and no other body can have its address.
        extent: Weak<Extent>,
    }

    impl Boxed {
        pub(super) fn extent_if_it_is(&self, body: &Body) -> Option<Extent> {
            let extent = self.extent.upgrade()?;
            (identity(body)? == self.identity).then(|| Extent::clone(&extent))
        }
    }

    /// The addresses of a body's box and of its table of methods. `None` if it is more than those.
    #[expect(unsafe_code, reason = "axum does not show the address")]
    fn identity(body: &Body) -> Option<[usize; 2]> {
        type Words = [*const (); 2];
        (size_of::<Body>() == size_of::<Words>()).then(|| {
            // SAFETY: a `Body` owns a boxed trait object. That takes two pointers, so at this size it has
            // no padding and no other field. The pointers are only compared.
            unsafe { std::mem::transmute_copy::<Body, Words>(body) }.map(<*const ()>::addr)
        })
    }

    impl IntoResponse for FileBody {
        fn into_response(self) -> Response {
            let extent = Arc::downgrade(&self.rest);
            let mut response = Response::new(Body::new(self));
            if let Some(identity) = identity(response.body()) {
                response.extensions_mut().insert(Boxed { identity, extent });
            }
            response
        }
    }
}

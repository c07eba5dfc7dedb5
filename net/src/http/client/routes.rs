//! The adaptive limits of one origin. Each route has its own, so that one that is sick, slow or a long
//! poll does not hold back the others.

use hyper::Method;
use ringfence::sync::AdaptiveLimit;
use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Further routes share the limit of the last.
const MOST_ROUTES: usize = 32;

/// How many segments of a path tell routes apart.
const SEGMENTS: usize = 3;

/// A method and the start of a path, without what looks like an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route(u64);

impl Route {
    pub(super) fn new(method: &Method, path: &str) -> Route {
        let mut hasher = DefaultHasher::new();
        method.hash(&mut hasher);
        for segment in path.split('/').skip(1).take(SEGMENTS) {
            // gRPC's names have dots, and often a version in them.
            let is_id = !segment.contains('.') && segment.bytes().any(|it| it.is_ascii_digit());
            (if is_id { "0" } else { segment }).hash(&mut hasher);
        }
        Route(hasher.finish())
    }
}

#[derive(Default)]
pub(super) struct Routes(RefCell<Vec<(Route, AdaptiveLimit)>>);

impl Routes {
    pub(super) fn limit_of(&self, route: Route) -> AdaptiveLimit {
        let mut routes = self.0.borrow_mut();
        let known = routes.iter().position(|(other, _)| *other == route);
        if known.is_none() && routes.len() < MOST_ROUTES {
            routes.push((route, AdaptiveLimit::new()));
        }
        routes[known.unwrap_or(routes.len() - 1)].1.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_do_not_make_a_route_and_names_and_methods_do() {
        let get = |path| Route::new(&Method::GET, path);
        assert_eq!(get("/v1/users/17/orders"), get("/v1/users/9f3a/cart"));
        assert_ne!(get("/v1/users/17"), get("/v1/events/17"));
        assert_ne!(get("/shop.v1.Orders/Get"), get("/shop.v1.Users/Get"));
        assert_ne!(get("/users"), Route::new(&Method::POST, "/users"));
    }
}

//! The adaptive limits of one origin. Each route has its own, so that one that is sick, slow or a long
//! poll does not hold back the others.

use hyper::Method;
use ringfence::sync::AdaptiveLimit;
use std::cell::RefCell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// How many segments of a path tell routes apart.
const SEGMENTS: usize = 3;

/// How many names are told apart at one place in a path, and at all places past the first segment
/// together. Further ones count as ids, which is what they most often are.
const MOST_SIBLINGS: usize = 32;
const MOST_NAMES: usize = 512;

/// What stands for any id, and for a segment past the end of the path.
const ID: u64 = 0;
const END: u64 = 1;

/// A method and the start of a path, as the hash of each name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route([u64; 1 + SEGMENTS]);

impl Route {
    pub(super) fn new(method: &Method, path: &str) -> Route {
        let mut names = [END; 1 + SEGMENTS];
        names[0] = hash(method);
        for (name, segment) in names[1..].iter_mut().zip(path.split('/').skip(1)) {
            *name = if is_id(segment) { ID } else { hash(segment) };
        }
        Route(names)
    }
}

fn hash(name: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(name)
}

/// Whether it has a digit, unless it is a version, or has a dot as gRPC's names do.
fn is_id(segment: &str) -> bool {
    let is_version =
        matches!(segment.as_bytes(), [b'v', b'0'..=b'9'] | [b'v', b'0'..=b'9', b'0'..=b'9']);
    !(is_version || segment.contains('.')) && segment.bytes().any(|it| it.is_ascii_digit())
}

#[derive(Default)]
pub(super) struct Routes(RefCell<(Place, usize)>);

/// A place in a path: the names that have followed it, or at the end the limit of its route.
#[derive(Default)]
struct Place {
    next: Vec<(u64, Place)>,
    limit: Option<AdaptiveLimit>,
}

impl Routes {
    pub(super) fn limit_of(&self, Route(names): Route) -> AdaptiveLimit {
        let (root, count) = &mut *self.0.borrow_mut();
        let end = names.into_iter().enumerate().fold(root, |Place { next, .. }, (depth, name)| {
            let find = |name| next.iter().position(|(known, _)| *known == name);
            let is_full = next.len() >= MOST_SIBLINGS || (depth > 1 && *count >= MOST_NAMES);
            let (name, known) = match find(name) {
                None if is_full => (ID, find(ID)),
                known => (name, known),
            };
            let at = known.unwrap_or_else(|| {
                *count += usize::from(depth > 1 && name > END);
                next.push((name, Place::default()));
                next.len() - 1
            });
            &mut next[at].1
        });
        end.limit.get_or_insert_with(AdaptiveLimit::new).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(path: &str) -> Route {
        Route::new(&Method::GET, path)
    }

    fn limits(place: &Place) -> usize {
        usize::from(place.limit.is_some())
            + place.next.iter().map(|it| limits(&it.1)).sum::<usize>()
    }

    /// How many limits there are once `paths` have been asked for too.
    fn limits_after(routes: &Routes, paths: impl IntoIterator<Item: AsRef<str>>) -> usize {
        paths.into_iter().for_each(|path| _ = routes.limit_of(get(path.as_ref())));
        limits(&routes.0.borrow().0)
    }

    fn word(random: &mut fastrand::Rng) -> String {
        (0..12).map(|_| random.lowercase()).collect()
    }

    #[test]
    fn ids_do_not_make_a_route_and_names_versions_and_methods_do() {
        assert_eq!(get("/v1/users/17/orders"), get("/v1/users/9f3a/cart"));
        assert_ne!(get("/v1/users/17"), get("/v1/events/17"));
        assert_ne!(get("/v1/users/17"), get("/v2/users/17"));
        assert_ne!(get("/users"), get("/users/17"));
        assert_ne!(get("/shop.v1.Orders/Get"), get("/shop.v1.Users/Get"));
        assert_ne!(get("/users"), Route::new(&Method::POST, "/users"));
    }

    #[test]
    fn ids_without_digits_come_to_share_a_limit_and_leave_room_for_other_routes() {
        let (routes, mut random) = (Routes::default(), fastrand::Rng::with_seed(1));
        let users = (0..1000).map(|_| format!("/users/{}/posts", word(&mut random)));
        assert_eq!(limits_after(&routes, users), MOST_SIBLINGS + 1);
        assert_eq!(limits_after(&routes, ["/orders", "/search", "/orders"]), MOST_SIBLINGS + 3);
    }

    #[test]
    fn paths_that_a_peer_chooses_take_bounded_room() {
        let mut random = fastrand::Rng::with_seed(1);
        let words = Vec::from_iter((0..40).map(|_| word(&mut random)));
        let mut pick = || &words[random.usize(..words.len())];
        let paths = (0..50_000).map(|_| format!("/{}/{}/{}", pick(), pick(), pick()));
        assert!(limits_after(&Routes::default(), paths) <= 2 * MOST_NAMES);
    }

    #[test]
    fn a_new_first_segment_has_its_own_limit_when_the_names_are_used_up() {
        let routes = Routes::default();
        let before = limits_after(&routes, (0..900).map(|n| format!("/files/{}.d/{n}.gz", n / 30)));
        assert_eq!(limits_after(&routes, ["/orders", "/search"]), before + 2);
    }
}

//! The tests are in `tests/`. This compiles the manual's examples that need their dependencies.

#[cfg(doctest)]
#[doc = include_str!("../../docs/http.md")]
struct Http;

#[cfg(doctest)]
#[doc = include_str!("../../docs/http-client.md")]
struct HttpClient;

#[cfg(doctest)]
#[doc = include_str!("../../docs/tokio.md")]
struct Tokio;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

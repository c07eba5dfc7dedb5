//! ringfence with the crates and programs of others.

mod adapters;
mod client;
mod departure;
mod files;
mod fixtures;
mod malformed;
mod moving;
mod overload;
mod protocols;
mod raw;
mod server;
mod slow;
mod stopping;

use ringfence_testkit::assert_travels;

#[test]
fn servers_settings_and_errors_travel_and_what_serves_stays_on_its_core() {
    use ringfence_net::http::{
        Client, ClientBuilder, ClientError, Executor, FileBody, FileReply, HttpServer, ReplyBody,
    };
    use ringfence_net::{Acceptor, Adapter, Connection, Copied, CopyError};
    use ringfence_net::{Server, StopHandle, Stopped};
    assert_travels!(true: Server, StopHandle, Stopped, Copied, CopyError);
    assert_travels!(true: HttpServer, ClientBuilder, ClientError);
    assert_travels!(false: Acceptor, Connection<'_>, Adapter, Client);
    // hyper and axum demand it of these, which check their thread when they are used.
    assert_travels!(true: Executor, ReplyBody, FileBody, FileReply);
}

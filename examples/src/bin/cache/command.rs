//! What the words of a request mean.

use crate::protocol::{Reply, number};
use crate::store::{Action, Operation};
use bytes::Bytes;
use ringfence::time::now;
use std::time::Duration;

pub(crate) enum Command {
    /// Needs no shard.
    Answer(Reply),
    /// The connection closes after this reply.
    Last(Reply),
    One(Operation),
    /// The reply is the sum of their counts.
    Sum(Vec<Operation>),
}

impl Command {
    pub(crate) fn new(name: &[u8], arguments: &[&[u8]]) -> Command {
        use Command::{Answer, Last, One, Sum};
        match (name.to_ascii_uppercase().as_slice(), arguments) {
            (b"GET", [key]) => One(Operation::new(key, Action::Get)),
            (b"SET", [key, value, options @ ..]) => match set(value, options) {
                Ok(action) => One(Operation::new(key, action)),
                Err(why) => Answer(Reply::Error(why)),
            },
            (b"DEL", [_, ..]) => {
                Sum(arguments.iter().map(|key| Operation::new(key, Action::Delete)).collect())
            }
            (b"PING", []) => Answer(Reply::Status("PONG")),
            (b"PING" | b"ECHO", [text]) => Answer(Reply::Value(Bytes::copy_from_slice(text))),
            (b"CONFIG", [verb, setting]) if verb.eq_ignore_ascii_case(b"GET") => {
                // `redis-benchmark` asks whether anything goes to disk.
                Answer(Reply::List(match *setting {
                    b"save" => &["save", ""],
                    b"appendonly" => &["appendonly", "no"],
                    _ => &[],
                }))
            }
            (b"QUIT", _) => Last(Reply::Status("OK")),
            // Otherwise any web page could have a browser post commands to a local cache.
            (b"POST" | b"HOST:", _) => Last(Reply::Malformed("this is not an HTTP server")),
            (b"GET" | b"SET" | b"DEL" | b"PING" | b"ECHO", _) => {
                Answer(Reply::Error("ERR wrong number of arguments"))
            }
            _ => Answer(Reply::Error(
                "ERR unknown command; use GET, SET, DEL, PING, ECHO, CONFIG GET or QUIT",
            )),
        }
    }
}

fn set(value: &[u8], options: &[&[u8]]) -> Result<Action, &'static str> {
    let after = |count, unit: fn(u64) -> Duration| {
        let life = number(count).filter(|&count| count > 0).map(unit);
        life.and_then(|life| now().checked_add(life))
            .ok_or("ERR invalid expire time; use a whole number above zero")
    };
    let expiry = match *options {
        [] => None,
        [unit, count] if unit.eq_ignore_ascii_case(b"EX") => {
            Some(after(count, Duration::from_secs)?)
        }
        [unit, count] if unit.eq_ignore_ascii_case(b"PX") => {
            Some(after(count, Duration::from_millis)?)
        }
        _ => return Err("ERR syntax error; use SET key value [EX seconds | PX milliseconds]"),
    };
    Ok(Action::Set { value: Bytes::copy_from_slice(value), expiry })
}

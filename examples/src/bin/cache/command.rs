//! What the words of a request mean.

use crate::protocol::{Reply, Version, number};
use crate::store::Action;
use ringfence::time::now;
use std::time::Duration;

/// The first release of Redis with `HELLO`. Clients choose their commands by this.
const REDIS_VERSION: &str = "6.0.0";

/// No command has a longer name.
const LONGEST_NAME: usize = 8;

pub(crate) enum Command<'a> {
    /// Needs no shard.
    Answer(Reply<'static>),
    /// The connection closes after this reply.
    Last(Reply<'static>),
    /// Describes the server, and changes to the version if one is named.
    Hello(Option<Version>),
    /// There are no transactions, so all from this to the end of one is refused.
    BeginTransaction,
    EndTransaction,
    One {
        key: &'a [u8],
        action: Action,
        value: &'a [u8],
    },
    /// The reply is how many of these keys there were.
    Delete(&'a [&'a [u8]]),
}

impl<'a> Command<'a> {
    #[inline]
    pub(crate) fn new(name: &[u8], arguments: &'a [&'a [u8]]) -> Command<'a> {
        use Command::{Answer, Delete, Last, One};
        let mut upper = [0; LONGEST_NAME];
        upper.iter_mut().zip(name).for_each(|(to, from)| *to = from.to_ascii_uppercase());
        match (upper.get(..name.len()).unwrap_or_default(), arguments) {
            (b"GET", [key]) => One { key, action: Action::Get, value: &[] },
            (b"SET", [key, value, options @ ..]) => match set(options) {
                Ok(action) => One { key, action, value },
                Err(why) => Answer(Reply::Error(why)),
            },
            (b"DEL", [_, ..]) => Delete(arguments),
            (b"PING", []) => Answer(Reply::Status("PONG")),
            (b"PING" | b"ECHO", [text]) => Answer(Reply::Value(text.to_vec().into())),
            (b"CONFIG", [verb, setting]) if verb.eq_ignore_ascii_case(b"GET") => {
                // `redis-benchmark` asks whether anything goes to disk.
                Answer(Reply::Map(match *setting {
                    b"save" => vec![("save", Reply::text(""))],
                    b"appendonly" => vec![("appendonly", Reply::text("no"))],
                    _ => vec![],
                }))
            }
            (b"HELLO", _) => {
                hello(arguments).map_or_else(|why| Answer(Reply::Error(why)), Command::Hello)
            }
            // Libraries introduce themselves, and nothing here lists clients.
            (b"CLIENT", [verb, _, _]) if verb.eq_ignore_ascii_case(b"SETINFO") => {
                Answer(Reply::Status("OK"))
            }
            (b"CLIENT", [verb, _]) if verb.eq_ignore_ascii_case(b"SETNAME") => {
                Answer(Reply::Status("OK"))
            }
            // ioredis holds its commands back until it has seen that nothing is loading.
            (b"INFO", _) => Answer(Reply::text(&format!(
                "# Server\r\nredis_version:{REDIS_VERSION}\r\n\r\n# Persistence\r\nloading:0\r\n"
            ))),
            (b"SELECT", [b"0"]) => Answer(Reply::Status("OK")),
            // What follows this in a pipeline must not be carried out on database 0.
            (b"SELECT", _) => Last(Reply::Error("ERR there is only database 0")),
            (b"MULTI", _) => Command::BeginTransaction,
            (b"EXEC" | b"DISCARD", _) => Command::EndTransaction,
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

fn hello(arguments: &[&[u8]]) -> Result<Option<Version>, &'static str> {
    let (version, options) = match arguments {
        [] => return Ok(None),
        [b"2", options @ ..] => (Version::Resp2, options),
        [b"3", options @ ..] => (Version::Resp3, options),
        _ => return Err("NOPROTO unsupported protocol version; use 2 or 3"),
    };
    match options {
        [] => Ok(Some(version)),
        [option, _] if option.eq_ignore_ascii_case(b"SETNAME") => Ok(Some(version)),
        _ => Err("ERR there is no authentication; use HELLO [version [SETNAME name]]"),
    }
}

/// The reply to `HELLO`.
pub(crate) fn greeting(version: Version) -> Reply<'static> {
    Reply::Map(vec![
        ("server", Reply::text("ringfence-cache")),
        ("version", Reply::text(REDIS_VERSION)),
        ("proto", Reply::Count(version as usize)),
        ("mode", Reply::text("standalone")),
        ("role", Reply::text("master")),
        ("modules", Reply::EmptyList),
    ])
}

fn set(options: &[&[u8]]) -> Result<Action, &'static str> {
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
    Ok(Action::Set { expiry })
}

//! What to send, and what must come back.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use socket2::SockRef;

/// How long a server may take to answer.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// An echo message is a window into one random pattern, so replies that cross are noticed.
const WINDOWS: usize = 4093;

/// A family of requests with their replies. The bytes are leaked, so the kernel may keep them.
pub enum Exchange {
    Echo { pattern: &'static [u8], size: usize },
    Http { request: &'static [u8], reply: &'static [u8], date: Range<usize> },
}

impl Exchange {
    pub fn echo(size: usize) -> Self {
        let mut pattern = vec![0; size + WINDOWS];
        fastrand::Rng::with_seed(1).fill(&mut pattern);
        Self::Echo { pattern: pattern.leak(), size }
    }

    /// Fetches `path` once. Every later reply must be the same, but for its date.
    pub fn http(server: SocketAddr, path: &str) -> Result<Self> {
        let request = format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n").leak().as_bytes();
        let mut stream = connect(server)?;
        stream.write_all(request)?;
        let mut reply = Vec::new();
        loop {
            let mut chunk = [0; 4096];
            match stream.read(&mut chunk)? {
                0 => bail!("the server closed the connection before it had answered"),
                len => reply.extend(&chunk[..len]),
            }
            if let Some(date) = date_of_whole(&reply)? {
                return Ok(Self::Http { request, reply: reply.leak(), date });
            }
        }
    }

    pub fn request(&self, serial: usize) -> &'static [u8] {
        match *self {
            Self::Echo { pattern, size } => &pattern[serial % WINDOWS..][..size],
            Self::Http { request, .. } => request,
        }
    }

    pub fn reply_len(&self) -> usize {
        match self {
            Self::Echo { size, .. } => *size,
            Self::Http { reply, .. } => reply.len(),
        }
    }

    /// Checks the part of a reply that starts at `offset`.
    pub fn check(&self, serial: usize, offset: usize, part: &[u8]) -> Result<()> {
        let span = offset..offset + part.len();
        ensure!(span.end <= self.reply_len(), "a reply is too long");
        let right = match self {
            Self::Echo { .. } => self.request(serial)[span] == *part,
            Self::Http { reply, date, .. } => {
                span.zip(part).all(|(at, byte)| reply[at] == *byte || date.contains(&at))
            }
        };
        ensure!(right, "a reply has the wrong bytes");
        Ok(())
    }

    /// Opens connections one by one, each with a round trip, so no accept queue overflows.
    pub fn open(&self, server: SocketAddr, connections: usize) -> Result<Vec<TcpStream>> {
        let mut reply = vec![0; self.reply_len()];
        let open_one = |serial| {
            let mut stream = connect(server)?;
            stream.write_all(self.request(serial))?;
            stream.read_exact(&mut reply)?;
            self.check(serial, 0, &reply)?;
            Ok(stream)
        };
        (0..connections).map(open_one).collect::<Result<_>>().context("first round trip")
    }
}

/// Where the date is in `reply`, or `None` while the reply is incomplete.
pub fn date_of_whole(reply: &[u8]) -> Result<Option<Range<usize>>> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_len) = head.parse(reply)? else { return Ok(None) };
    ensure!(head.code == Some(200), "the status is {:?}, not 200", head.code);
    let value = |name: &str| {
        let header = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        header.map(|header| header.value).with_context(|| format!("the reply has no {name}"))
    };
    let body_len: usize = str::from_utf8(value("content-length")?)?.parse()?;
    let date = value("date")?;
    let date_start = date.as_ptr().addr() - reply.as_ptr().addr();
    Ok((reply.len() >= head_len + body_len).then_some(date_start..date_start + date.len()))
}

pub fn connect(server: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&server, PATIENCE)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    reset_on_close(SockRef::from(&stream))?;
    Ok(stream)
}

/// Leaves no socket in `TIME_WAIT` to slow the next run.
pub fn reset_on_close(socket: SockRef<'_>) -> std::io::Result<()> {
    socket.set_linger(Some(Duration::ZERO))
}

//! A connection, with a record of all that went in and came out.

use ringfence::scope;
use ringfence_net::TcpStream;
use std::cell::RefCell;
use std::io;

/// A message's number fills six bits of each of its bytes.
const MOST_MESSAGES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// Its future was dropped.
    Unknown,
    Sent,
    Failed,
}

pub(super) struct Wire {
    pub sender: TcpStream,
    pub receiver: TcpStream,
    /// The length and the fate of each send, in the order of their first polls.
    pub messages: RefCell<Vec<(usize, Fate)>>,
    /// What `take_unsent` gave.
    pub rests: RefCell<Vec<Vec<u8>>>,
    pub received: RefCell<Vec<u8>>,
}

fn message(number: usize, len: usize) -> Vec<u8> {
    (0..len).map(|offset| (number << 2 | (offset % 3)) as u8).collect()
}

impl Wire {
    pub(super) fn new((sender, receiver): (TcpStream, TcpStream)) -> Wire {
        let (messages, rests, received) = Default::default();
        Wire { sender, receiver, messages, rests, received }
    }

    /// The number and the bytes of a message that is about to be sent, if numbers are left.
    pub(super) fn next_message(&self, len: usize) -> Option<(usize, Vec<u8>)> {
        let mut messages = self.messages.borrow_mut();
        let number = Some(messages.len()).filter(|&number| number < MOST_MESSAGES)?;
        messages.push((len, Fate::Unknown));
        Some((number, message(number, len)))
    }

    /// Bytes that the kernel has taken and no receive has returned.
    pub(super) fn backlog(&self) -> usize {
        (self.sender.bytes_sent() as usize).saturating_sub(self.received.borrow().len())
    }

    /// Closes the wire, reads the rest, and checks that the two ends agree (G4, G5).
    pub(super) async fn audit(self, may_be_reset: bool) {
        let Wire { sender, receiver, messages, rests, received } = self;
        let (mut rests, mut received) = (rests.into_inner(), received.into_inner());
        rests.extend(sender.take_unsent());
        let sent = sender.bytes_sent() as usize;
        drop(sender);
        let drain = scope("drain").fail_fast(async |s| -> io::Result<()> {
            while let Some(buf) = receiver.recv(s.pool()).await? {
                received.extend_from_slice(&buf);
            }
            Ok(())
        });
        let drained = drain.await;
        if !may_be_reset {
            drained.unwrap();
            assert_eq!(received.len(), sent, "G5: bytes received, against `bytes_sent`");
        }

        let (mut stream, mut rests) = (&received[..], rests.into_iter());
        for (number, (len, fate)) in messages.into_inner().into_iter().enumerate() {
            let whole = message(number, len);
            let arrived = whole.iter().zip(stream).take_while(|(a, b)| a == b).count();
            stream = &stream[arrived..];
            if may_be_reset && stream.is_empty() {
                return;
            }
            if fate != Fate::Unknown {
                assert_eq!(arrived == len, fate == Fate::Sent, "G4: {arrived} of {len}, {fate:?}");
            }
            if (1..len).contains(&arrived) {
                assert_eq!(rests.next().as_deref(), Some(&whole[arrived..]), "G5: the unsent rest");
            }
        }
        assert_eq!(stream, b"", "G5: bytes out of order");
        assert_eq!(rests.next(), None, "G5: an unsent rest of no half-sent message");
    }
}

//! What every kind of datagram socket can do.

/// Gives a type whose field `socket` is a datagram socket the calls that name no address. `$std` is
/// its counterpart in the standard library.
macro_rules! datagram_calls {
    ($type:ident, $std:ty) => {
        impl $type {
            /// Takes over a socket.
            pub fn from_std(socket: $std) -> std::io::Result<$type> {
                Ok($type { socket: ringfence::io::DatagramSocket::from_fd(socket.into())? })
            }

            /// Gives up the socket, in blocking mode. The datagrams that were not received are
            /// still in it.
            pub fn into_std(self) -> std::io::Result<$std> {
                self.socket.into_fd().map(Into::into)
            }

            /// Like [`recv_from`](Self::recv_from), without the sender's address.
            ///
            /// # Cancellation
            /// A datagram that arrives while this is being cancelled is returned, or kept for the
            /// next call.
            pub async fn recv<'s>(
                &self,
                pool: ringfence::buf::Pool<'s>,
                max_len: usize,
            ) -> std::io::Result<ringfence::io::Datagram<'s>> {
                Ok(self.socket.recv_from(pool, max_len).await?.0)
            }

            /// Like [`send_to`](Self::send_to), to the connected peer.
            ///
            /// # Cancellation
            /// If this fails or is dropped, the datagram has not been sent and will not be.
            pub async fn send(&self, bytes: impl AsRef<[u8]>) -> std::io::Result<()> {
                self.socket.send_to(bytes.as_ref(), None).await
            }
        }

        /// For options that have no method here, with `socket2::SockRef` for instance.
        impl std::os::fd::AsFd for $type {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.socket.as_fd()
            }
        }
    };
}

pub(crate) use datagram_calls;

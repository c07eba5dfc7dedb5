//! What every kind of byte stream can do, and every kind of listener.

/// Gives a type whose field `socket` is a stream socket the calls of a byte stream. `$std` is its
/// counterpart in the standard library.
macro_rules! stream_calls {
    ($stream:ident, $std:ty) => {
        impl $stream {
            /// Takes over a connected socket.
            pub fn from_std(stream: $std) -> std::io::Result<$stream> {
                Ok($stream { socket: ringfence::io::Socket::from_fd(stream.into())? })
            }

            pub(crate) fn from_socket(socket: ringfence::io::Socket) -> $stream {
                $stream { socket }
            }

            /// Gives up the socket, in blocking mode, with the bytes that had been received and not read.
            /// To move it to another core, follow this with [`from_std`](Self::from_std) and
            /// [`unread`](Self::unread) there.
            ///
            /// # Errors
            /// If half a send is [unsent](Self::take_unsent), or the connection was found reset.
            ///
            /// # Cancellation
            /// It is not refused. Dropping the future closes the socket.
            pub async fn into_std(self) -> std::io::Result<($std, Vec<u8>)> {
                let parts = self.socket.into_parts().await?;
                Ok((parts.fd.into(), parts.unread))
            }

            /// Receives the next bytes, or `None` once the peer has finished sending.
            ///
            /// # Cancellation
            /// Bytes that arrive while this is being cancelled are returned, or kept for the next call.
            #[inline]
            pub fn recv<'s>(
                &self,
                pool: ringfence::buf::Pool<'s>,
            ) -> impl Future<Output = std::io::Result<Option<ringfence::buf::Buf<'s>>>> {
                self.socket.recv(pool)
            }

            /// Receives exactly `len` bytes, as one buffer of any size. Memory is taken as they
            /// arrive, so bound a `len` that comes from the peer.
            ///
            /// # Errors
            /// `UnexpectedEof` if the stream ends first. The bytes that did come are kept.
            ///
            /// # Cancellation
            /// The bytes that have arrived are kept for the next call.
            pub fn read_exact<'s>(
                &self,
                pool: ringfence::buf::Pool<'s>,
                len: usize,
            ) -> impl Future<Output = std::io::Result<ringfence::buf::Buf<'s>>> {
                self.socket.read_exact(pool, len)
            }

            /// Like [`recv`](Self::recv), but the bytes are still to be read afterwards. Asking again
            /// gives the same ones, so wait for more with [`peek_exact`](Self::peek_exact).
            ///
            /// # Cancellation
            /// Nothing is consumed.
            pub async fn peek<'s>(
                &self,
                pool: ringfence::buf::Pool<'s>,
            ) -> std::io::Result<Option<ringfence::buf::Buf<'s>>> {
                Ok(self.recv(pool).await?.inspect(|buf| self.unread(buf)))
            }

            /// Like [`read_exact`](Self::read_exact), but the bytes are still to be read afterwards.
            ///
            /// ```
            /// # use ringfence::buf::Pool;
            #[doc = concat!("async fn is_tls(stream: &ringfence_net::", stringify!($stream), ", pool: Pool<'_>) -> std::io::Result<bool> {")]
            ///     Ok(*stream.peek_exact(pool, 2).await? == [0x16, 0x03])
            /// }
            /// ```
            ///
            /// # Errors
            /// As for `read_exact`.
            ///
            /// # Cancellation
            /// Nothing is consumed.
            pub async fn peek_exact<'s>(
                &self,
                pool: ringfence::buf::Pool<'s>,
                len: usize,
            ) -> std::io::Result<ringfence::buf::Buf<'s>> {
                self.read_exact(pool, len).await.inspect(|buf| self.unread(buf))
            }

            /// Puts a copy of `bytes` in front of what has yet to be read: what a parser did not
            /// need, or the unread bytes from `into_std`.
            pub fn unread(&self, bytes: &[u8]) {
                self.socket.unread(bytes);
            }

            /// Sends all of `buf`, after any sends that were begun earlier.
            ///
            /// # Cancellation
            /// Once this or its scope has returned, nothing more goes out and
            /// [`bytes_sent`](Self::bytes_sent) is exact. If only a part went out, further sends fail
            /// until [`take_unsent`](Self::take_unsent) is called. What the peer has seen cannot be undone.
            #[inline]
            pub fn send_all<'s>(
                &self,
                buf: impl Into<ringfence::buf::Buf<'s>>,
            ) -> impl Future<Output = std::io::Result<()>> {
                self.socket.send_all(buf)
            }

            /// Sends several buffers as one [`send_all`](Self::send_all), without joining them first.
            ///
            /// # Cancellation
            /// As for `send_all`.
            pub fn send_vectored<'s>(
                &self,
                bufs: impl IntoIterator<Item: Into<ringfence::buf::Buf<'s>>>,
            ) -> impl Future<Output = std::io::Result<()>> {
                self.socket.send_vectored(bufs)
            }

            /// Sends `range` of `file` as one send, without a copy where that is possible. The core rarely
            /// waits for the disk: a thread loads what is not cached.
            ///
            /// # Errors
            /// `UnexpectedEof` if the file ends before the range does, even if it shrinks meanwhile.
            ///
            /// # Cancellation
            /// As for [`send_all`](Self::send_all), but the rest is in
            /// [`take_unsent_range`](Self::take_unsent_range).
            pub fn send_file(
                &self,
                file: &ringfence::fs::File,
                range: std::ops::Range<u64>,
            ) -> impl Future<Output = std::io::Result<()>> {
                self.socket.send_file(file, range)
            }

            /// Closes one direction or both. The writing one closes after earlier sends. It succeeds
            /// on a connection that is over already, even by a reset.
            ///
            /// # Cancellation
            /// Closing is not refused, but waiting for earlier sends is a wait.
            pub fn shutdown(
                &self,
                how: std::net::Shutdown,
            ) -> impl Future<Output = std::io::Result<()>> {
                self.socket.shutdown(how)
            }

            /// How many bytes the kernel has taken from sends.
            #[must_use]
            pub fn bytes_sent(&self) -> u64 {
                self.socket.bytes_sent()
            }

            /// The rest of a send that stopped half-way, if there is one. Taking it allows sends again.
            #[must_use = "dropping the rest breaks the stream's framing"]
            pub fn take_unsent(&self) -> Option<Vec<u8>> {
                self.socket.take_unsent()
            }

            /// What a [`send_file`](Self::send_file) that was cut short has left of its range. Taking it
            /// allows sends again.
            #[must_use = "dropping the rest breaks the stream's framing"]
            pub fn take_unsent_range(&self) -> Option<std::ops::Range<u64>> {
                self.socket.take_unsent_range()
            }

            /// Whether a send or a receive has ever been cancelled, refused or dropped before its
            /// end. No byte was lost, but an exchange may be half done, so a connection pool
            /// should not reuse the stream.
            #[must_use]
            pub fn was_interrupted(&self) -> bool {
                self.socket.was_interrupted()
            }
        }

        crate::stream::socket_views!($stream);

        impl From<$stream> for ringfence::io::Socket {
            fn from(stream: $stream) -> ringfence::io::Socket {
                stream.socket
            }
        }
    };
}

/// Gives a type whose field `socket` is a listening socket the calls that name no address.
macro_rules! listener_calls {
    ($listener:ident, $std:ty, $std_stream:ty) => {
        impl $listener {
            /// Takes over a listening socket.
            pub fn from_std(listener: $std) -> std::io::Result<$listener> {
                Ok($listener { socket: ringfence::io::Socket::from_fd(listener.into())? })
            }

            /// Gives up the socket, with the connections that it had accepted and not handed out. All are
            /// in blocking mode.
            ///
            /// # Cancellation
            /// It is not refused. Dropping the future closes them.
            pub async fn into_std(self) -> std::io::Result<($std, Vec<$std_stream>)> {
                let parts = self.socket.into_parts().await?;
                Ok((parts.fd.into(), parts.connections.into_iter().map(Into::into).collect()))
            }
        }

        crate::stream::socket_views!($listener);
    };
}

/// Lends out the field `socket` of a type, and its descriptor.
macro_rules! socket_views {
    ($type:ident) => {
        impl AsRef<ringfence::io::Socket> for $type {
            fn as_ref(&self) -> &ringfence::io::Socket {
                &self.socket
            }
        }

        /// For options. Reading or writing through it would overtake what the runtime holds.
        ///
        /// # Panics
        /// In the simulator, which has no descriptors. [`Socket::fd`](ringfence::io::Socket::fd)
        /// gives `None` there.
        impl std::os::fd::AsFd for $type {
            #[track_caller]
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.socket.fd().expect("a simulated socket has no descriptor: use `as_ref().fd()`")
            }
        }
    };
}

pub(crate) use {listener_calls, socket_views, stream_calls};

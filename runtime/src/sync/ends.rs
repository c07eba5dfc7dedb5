//! The public ends of a channel, written once for `sync` and `remote`.

/// Defines `channel` and its types, which share a [`Queue`](super::Queue) in a `$shared<$lock<_>>`.
/// `$send` and `$recv` name their waits. It is a macro so that users see no parameter for the lock.
macro_rules! channel_ends {
    ($module:literal, $shared:ident, $lock:ident, $send:literal, $recv:literal) => {
        use crate::context::Core;
        use crate::error::Cancelled;
        use crate::sync::{Lock, Queue, SendError, with_permit};
        use crate::time::within;
        use std::time::Duration;
        use std::{fmt, mem};

        /// Makes a queue that holds at most `capacity` messages. Both ends can be cloned or shared,
        /// each message goes to one receiver, and waiters are served in order of arrival.
        ///
        /// ```
        /// # ringfence::Runtime::new().unwrap().block_on(async {
        #[doc = concat!("let (sender, receiver) = ringfence::", $module, "::channel(8);")]
        /// sender.send("hello").await?;
        /// drop(sender);
        /// assert_eq!((receiver.recv().await?, receiver.recv().await?), (Some("hello"), None));
        /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
        /// ```
        ///
        /// # Panics
        /// If `capacity` is zero.
        #[track_caller]
        #[must_use]
        pub fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
            let queue = $shared::new($lock::new(Queue::new(capacity)));
            (Sender(queue.clone()), Receiver(queue))
        }

        /// Makes a [`channel`] with no limit, for a sender that cannot wait, such as a destructor.
        /// Nothing pushes back, so do not let a peer decide how much is sent.
        ///
        /// ```
        #[doc = concat!("use ringfence::", $module, "::unbounded_channel;")]
        ///
        /// let (sender, receiver) = unbounded_channel();
        /// (0..1000).try_for_each(|number| sender.send(number))?;
        /// assert_eq!(receiver.len(), 1000);
        /// # std::io::Result::Ok(())
        /// ```
        #[must_use]
        pub fn unbounded_channel<T>() -> (UnboundedSender<T>, Receiver<T>) {
            let (sender, receiver) = channel(usize::MAX);
            (UnboundedSender(sender), receiver)
        }

        /// The sending end of an [`unbounded_channel`].
        pub struct UnboundedSender<T>(Sender<T>);

        impl<T> UnboundedSender<T> {
            /// Queues `message`. It works in a cancelled scope, and needs no runtime.
            ///
            /// # Errors
            /// [`SendError::Closed`] if the receivers are gone or closed.
            pub fn send(&self, message: T) -> Result<(), SendError<T>> {
                self.0.try_send(message)
            }

            /// Whether every receiver is gone, or one has [closed](Receiver::close) it.
            #[must_use]
            pub fn is_closed(&self) -> bool {
                self.0.is_closed()
            }
        }

        impl<T> Clone for UnboundedSender<T> {
            fn clone(&self) -> UnboundedSender<T> {
                UnboundedSender(self.0.clone())
            }
        }

        impl<T> fmt::Debug for UnboundedSender<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple("UnboundedSender").field(&self.0).finish()
            }
        }

        /// The sending end of a [`channel`].
        pub struct Sender<T>($shared<$lock<Queue<T>>>);

        impl<T> Sender<T> {
            /// Waits for room, and queues `message`.
            ///
            /// # Errors
            /// [`SendError::Closed`] if the receivers are gone or closed.
            ///
            /// # Cancellation
            /// If this returns, the message is either queued or in the error. To limit the wait, use
            /// [`send_timeout`](Self::send_timeout). In a [`select!`](crate::select!), wait with
            /// [`reserve`](Self::reserve), since a losing arm drops what was moved into it.
            pub async fn send(&self, message: T) -> Result<(), SendError<T>> {
                let mut message = Some(message);
                let mut take = || message.take().expect("it is taken once");
                let push = |queue: &mut Queue<T>, to_wake: &mut _| queue.push(take(), to_wake);
                match with_permit($send, &*self.0, |queue| &mut queue.room, push).await {
                    Ok(Some(sent)) => sent,
                    Ok(None) => Err(SendError::Closed(take())),
                    Err(cancelled) => Err(SendError::Cancelled(take(), cancelled)),
                }
            }

            /// Like [`send`](Self::send), but waits for at most `budget`. Zero sends only if there
            /// is room now.
            ///
            /// # Errors
            /// [`SendError::TimedOut`], with the message, if no room came. Otherwise as for `send`.
            ///
            /// # Cancellation
            /// As for `send`.
            pub async fn send_timeout(
                &self,
                message: T,
                budget: Duration,
            ) -> Result<(), SendError<T>> {
                match within(budget, self.reserve()).await.flatten() {
                    Ok(Some(reservation)) => reservation.send(message),
                    Ok(None) => Err(SendError::Closed(message)),
                    Err(_) => match Core::current().check() {
                        Ok(()) => self.try_send(message).map_err(SendError::after_timeout),
                        Err(cancelled) => Err(SendError::Cancelled(message, cancelled)),
                    },
                }
            }

            /// Queues `message` if there is room now. It never takes the room that a waiter is owed,
            /// and needs no runtime.
            ///
            /// # Errors
            /// [`SendError::Full`] if there is none, and [`SendError::Closed`] if the receivers are gone or closed.
            pub fn try_send(&self, message: T) -> Result<(), SendError<T>> {
                self.0.update(|queue, to_wake| queue.try_push(message, to_wake))
            }

            /// Waits for room for one message. Gives `None` if the receivers are gone or closed.
            ///
            /// # Cancellation
            /// Only the place in the queue is lost.
            pub fn reserve(
                &self,
            ) -> impl Future<Output = Result<Option<Reservation<'_, T>>, Cancelled>> {
                with_permit($send, &*self.0, |queue| &mut queue.room, |_, _| Reservation(self))
            }

            /// Whether every receiver is gone, or one has [closed](Receiver::close) it.
            #[must_use]
            pub fn is_closed(&self) -> bool {
                self.0.locked().room.is_closed()
            }
        }

        impl<T> Clone for Sender<T> {
            fn clone(&self) -> Sender<T> {
                self.0.locked().senders += 1;
                Sender(self.0.clone())
            }
        }

        impl<T> Drop for Sender<T> {
            fn drop(&mut self) {
                self.0.update(Queue::remove_sender);
            }
        }

        impl<T> fmt::Debug for Sender<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct("Sender").field("closed", &self.is_closed()).finish_non_exhaustive()
            }
        }

        /// Room for one message, from [`Sender::reserve`]. Dropping it gives the room back.
        #[must_use = "the room is given back at once unless it is used"]
        pub struct Reservation<'a, T>(&'a Sender<T>);

        impl<T> Reservation<'_, T> {
            /// Queues `message`, unless the receivers have gone or closed meanwhile.
            ///
            /// # Errors
            /// [`SendError::Closed`] if they have.
            pub fn send(self, message: T) -> Result<(), SendError<T>> {
                let Sender(queue) = mem::ManuallyDrop::new(self).0;
                queue.update(|queue, to_wake| queue.push(message, to_wake))
            }
        }

        impl<T> Drop for Reservation<'_, T> {
            fn drop(&mut self) {
                self.0.0.update(|queue, to_wake| queue.room.give(1, to_wake));
            }
        }

        impl<T> fmt::Debug for Reservation<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct("Reservation").finish_non_exhaustive()
            }
        }

        /// The receiving end of a [`channel`]. What is still queued is dropped with the last one.
        pub struct Receiver<T>($shared<$lock<Queue<T>>>);

        impl<T> Receiver<T> {
            /// Waits for the next message. Gives `None` once the queue is empty, and every sender is
            /// gone or it is [closed](Self::close).
            ///
            /// # Cancellation
            /// A message is either returned or left in the queue, also if this future is dropped.
            pub fn recv(&self) -> impl Future<Output = Result<Option<T>, Cancelled>> {
                self.recv_as($recv)
            }

            pub(super) fn recv_as(
                &self,
                name: &'static str,
            ) -> impl Future<Output = Result<Option<T>, Cancelled>> {
                with_permit(name, &*self.0, |queue| &mut queue.messages, Queue::pop)
            }

            /// Takes a message that no waiter is owed, if there is one. It works in a cancelled
            /// scope, and needs no runtime.
            #[must_use]
            pub fn try_recv(&self) -> Option<T> {
                self.0.update(Queue::try_pop)
            }

            /// Makes every send fail from now on, those that wait too. What is queued can still be
            /// received, so a worker can stop without losing a message.
            ///
            /// ```
            #[doc = concat!("let (sender, receiver) = ringfence::", $module, "::channel(8);")]
            /// sender.try_send("before")?;
            /// receiver.close();
            /// assert!(sender.try_send("after").is_err());
            /// assert_eq!((receiver.try_recv(), receiver.try_recv()), (Some("before"), None));
            /// # std::io::Result::Ok(())
            /// ```
            pub fn close(&self) {
                self.0.update(Queue::close);
            }

            /// How many messages are queued.
            #[must_use]
            pub fn len(&self) -> usize {
                self.0.locked().len()
            }

            /// Whether no message is queued.
            #[must_use]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }
        }

        impl<T> Clone for Receiver<T> {
            fn clone(&self) -> Receiver<T> {
                self.0.locked().receivers += 1;
                Receiver(self.0.clone())
            }
        }

        impl<T> Drop for Receiver<T> {
            fn drop(&mut self) {
                self.0.update(Queue::remove_receiver);
            }
        }

        impl<T> fmt::Debug for Receiver<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct("Receiver").field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
}

pub(crate) use channel_ends;

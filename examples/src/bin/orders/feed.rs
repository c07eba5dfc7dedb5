//! Telling the listeners on every core of each new order.

use crate::order::Order;
use axum::extract::ws::{CloseFrame, Message, Utf8Bytes, WebSocket, WebSocketUpgrade, close_code};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use ringfence_net::StopHandle;
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;
use tokio::sync::broadcast;
use tokio::time::timeout;

/// How many orders a listener may fall behind. Then its stream ends, so it never has a gap.
const BACKLOG: usize = 1024;
/// Listeners have nothing to say, so their messages may be this long at most.
const MAX_MESSAGE: usize = 1024;

#[derive(Clone)]
pub(crate) struct Feed {
    orders: broadcast::Sender<Utf8Bytes>,
    stop: StopHandle,
    send_timeout: Duration,
}

impl Feed {
    pub(crate) fn new(stop: StopHandle, send_timeout: Duration) -> Feed {
        Feed { orders: broadcast::Sender::new(BACKLOG), stop, send_timeout }
    }

    pub(crate) fn announce(&self, order: &Order) {
        // It fails only if nobody listens.
        let _ = self.orders.send(order.to_json().into());
    }

    pub(crate) fn events(&self) -> Response {
        let events =
            self.listen().map(|json| Ok::<_, Infallible>(Event::default().data(json.as_str())));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    pub(crate) fn websocket(&self, upgrade: WebSocketUpgrade) -> Response {
        let (orders, send_timeout) = (self.listen(), self.send_timeout);
        let upgrade = upgrade.read_buffer_size(MAX_MESSAGE).max_frame_size(MAX_MESSAGE);
        let upgrade = upgrade.max_message_size(MAX_MESSAGE);
        upgrade.on_upgrade(move |socket| forward(orders, socket, send_timeout))
    }

    /// The orders from now on, until the server is told to stop.
    fn listen(&self) -> impl Stream<Item = Utf8Bytes> + use<> {
        let next =
            async |mut orders: broadcast::Receiver<_>| Some((orders.recv().await.ok()?, orders));
        stream::unfold(self.orders.subscribe(), next).take_until(self.stop.stopping())
    }
}

/// axum runs this in a task of tokio's, so it uses tokio's timeout.
async fn forward(orders: impl Stream<Item = Utf8Bytes>, mut socket: WebSocket, patience: Duration) {
    let mut orders = pin!(orders);
    loop {
        tokio::select! {
            order = orders.next() => {
                let Some(order) = order else { break };
                let Ok(Ok(())) = timeout(patience, socket.send(Message::Text(order))).await else {
                    return;
                };
            }
            // Reading answers pings, and finds that the client has left.
            message = socket.recv() => {
                let Some(Ok(_)) = message else { return };
            }
        }
    }
    let farewell = CloseFrame { code: close_code::AGAIN, reason: "connect again".into() };
    let _ = timeout(patience, socket.send(Message::Close(Some(farewell)))).await;
}

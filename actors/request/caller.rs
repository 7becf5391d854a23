//! The way back to whoever sent a message.

use actix::{
    Actor, Message,
    dev::{MessageResponse, OneshotSender},
};

use crate::types::Error;

/// After `do_send` there is no caller, and the request runs to its end.
pub(in crate::actors) struct Caller<T>(Option<OneshotSender<Result<T, Error>>>);

impl<T> Caller<T> {
    /// Only the first reply is sent.
    pub fn reply(&mut self, result: Result<T, Error>) {
        if let Some(sender) = self.0.take() {
            let _ = sender.send(result);
        }
    }

    /// Ends when the caller has dropped the reply's future.
    pub async fn gone(&mut self) {
        match &mut self.0 {
            Some(sender) => sender.closed().await,
            None => std::future::pending().await,
        }
    }
}

/// A handler's result that takes over the reply channel, to answer later and to see when the caller has left.
pub struct Deferred<T>(Box<dyn FnOnce(Option<OneshotSender<T>>)>);

impl<T: 'static> Deferred<Result<T, Error>> {
    pub(in crate::actors) fn new(start: impl FnOnce(Caller<T>) + 'static) -> Self {
        Self(Box::new(|sender| start(Caller(sender))))
    }

    pub(in crate::actors) fn ready(result: Result<T, Error>) -> Self {
        Self::new(|mut caller| caller.reply(result))
    }

    /// Replies with the result of `work`, which is cancelled if the caller leaves.
    pub(in crate::actors) fn from_future(work: impl Future<Output = Result<T, Error>> + 'static) -> Self {
        Self::new(|mut caller| {
            actix_rt::spawn(async move {
                tokio::select! {
                    result = work => caller.reply(result),
                    () = caller.gone() => {}
                }
            });
        })
    }
}

impl<A: Actor, M: Message> MessageResponse<A, M> for Deferred<M::Result> {
    fn handle(self, _: &mut A::Context, reply: Option<OneshotSender<M::Result>>) {
        self.0(reply);
    }
}

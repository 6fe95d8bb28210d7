//! What a handler answers through.

use std::cell::{Cell, RefCell};

use annal_api::{Message, Notice, Sink};

/// Each method returns whether more is wanted.
pub struct Replies<'a, R> {
    sink: RefCell<Sink<'a, R>>,
    has_failed: Cell<bool>,
}

impl<'a, R> Replies<'a, R> {
    pub(crate) fn new(sink: Sink<'a, R>) -> Self {
        Self {
            sink: RefCell::new(sink),
            has_failed: Cell::new(false),
        }
    }

    pub(crate) fn send(&self, reply: R) -> bool {
        self.sink.borrow_mut()(Message::Reply(reply))
    }

    pub(crate) fn send_all(&self, replies: impl IntoIterator<Item = R>) -> bool {
        replies.into_iter().all(|reply| self.send(reply))
    }

    pub(crate) fn notice(&self, notice: Notice) -> bool {
        self.sink.borrow_mut()(Message::Notice(notice))
    }

    pub(crate) fn output(&self, bytes: Vec<u8>) -> bool {
        self.sink.borrow_mut()(Message::Output(bytes))
    }

    pub(crate) fn progress(&self, done: u64, total: u64) -> bool {
        self.notice(Notice::Progress { done, total })
    }

    /// For work that goes on whether or not anyone listens.
    pub(crate) fn progress_bar(&self) -> impl FnMut(u64, u64) {
        |done, total| {
            self.progress(done, total);
        }
    }

    /// Has the audit record a failure, for a command that ends well and has not done what was
    /// asked.
    pub(crate) fn mark_failed(&self) {
        self.has_failed.set(true);
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.get()
    }
}

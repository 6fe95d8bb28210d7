//! Giving leases back.

use annal_wire::Change;

use crate::recalls::{Recall, Waiting};
use crate::state::State;

impl State {
    pub fn note_recall(&mut self, recall: Recall) {
        // It was sent before the server knew that every lease had been given up, so it is about
        // none that counts.
        if self.queue.applied < self.floor && self.cache.nodes.is_empty() {
            return self.answer(recall);
        }
        let answered = self
            .link
            .awaited
            .iter()
            .filter(|(_, ending)| ending.is_some());
        let unused_answers = answered.map(|(tag, _)| *tag).collect();
        self.link.recalls.waiting.push(Waiting {
            recall,
            arrived: self.env.uptime(),
            unused_answers,
        });
        self.answer_recalls();
    }

    /// Answers those that are due, and without a connection all.
    pub fn answer_recalls(&mut self) {
        if self.link.recalls.is_empty() {
            return;
        }
        let now = self.env.uptime();
        for waiting in std::mem::take(&mut self.link.recalls.waiting) {
            let is_unused = waiting
                .unused_answers
                .iter()
                .any(|tag| self.link.awaited.contains_key(tag));
            if self.link.is_up && (is_unused || now < self.link.recalls.due_at(&waiting)) {
                self.link.recalls.waiting.push(waiting);
            } else {
                self.answer(waiting.recall);
            }
        }
    }

    fn answer(
        &mut self,
        Recall {
            id,
            nodes,
            stays_shared,
            names_changed,
        }: Recall,
    ) {
        self.habit = Default::default();
        for node in nodes.iter().flatten() {
            self.end_turn(*node, stays_shared, names_changed);
        }
        self.release(nodes.as_deref(), stays_shared);
        let number = self.tell(Change::Return(id));
        if nodes.is_none() && !stays_shared {
            self.floor = number;
        }
    }
}

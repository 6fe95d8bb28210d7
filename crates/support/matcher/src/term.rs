//! One pattern without `;` or `,`: whether it is in a record, how well, and where.

use std::ops::Range;
use std::sync::OnceLock;

use crate::automaton::{Automaton, Reading};
use crate::myers::Myers;
use crate::pattern::Node;
use crate::{Costs, text};

const FORWARD: Reading = Reading {
    from: 0,
    is_backward: false,
    is_anchored: false,
    patience: usize::MAX,
};
/// After so many spans in one record, the longest match is looked for only so far. Otherwise
/// `a|a#z` would be quadratic.
const IMPATIENT: (usize, usize) = (64, 256);

/// Of many patterns few are ever tried, so each way to match is built when it is first needed.
pub(crate) struct Term {
    tree: Node,
    errors: u8,
    costs: Costs,
    plain: OnceLock<Option<Box<Myers>>>,
    forward: OnceLock<Box<Automaton>>,
    backward: OnceLock<Box<Automaton>>,
}

impl Term {
    pub fn new(tree: Node, errors: u8, costs: Costs) -> Self {
        Self {
            tree,
            errors,
            costs,
            plain: OnceLock::new(),
            forward: OnceLock::new(),
            backward: OnceLock::new(),
        }
    }

    fn forward(&self) -> &Automaton {
        self.forward
            .get_or_init(|| Automaton::new(&self.tree, self.costs).into())
    }

    /// Stops at the first cost that is `enough`.
    fn least_cost(&self, record: &[u8], enough: u8) -> Option<u8> {
        let plain = || {
            Myers::new(&self.tree)
                .filter(|_| self.costs == Costs::default())
                .map(Box::new)
        };
        if let Some(plain) = self.plain.get_or_init(plain) {
            return Some(plain.distance(record, enough.into()) as u8)
                .filter(|cost| *cost <= self.errors);
        }
        let mut least = None;
        self.forward()
            .run(record, FORWARD, self.errors, &mut |_, cost| {
                least = Some(cost.min(least.unwrap_or(cost)));
                cost > enough
            });
        least
    }

    pub fn is_in(&self, record: &[u8]) -> bool {
        self.least_cost(record, self.errors).is_some()
    }

    pub fn errors_in(&self, record: &[u8]) -> Option<u8> {
        self.least_cost(record, 0)
    }

    /// Gives a function from a place to the next span. With no errors these are grep's, leftmost
    /// and longest. With some, a match gives way to a better one that it overlaps, and ends where
    /// it costs least.
    pub fn spans<'a>(&'a self, record: &'a [u8]) -> impl FnMut(usize) -> Option<Range<usize>> {
        let backward = self
            .backward
            .get_or_init(|| Automaton::new(&self.tree.reversed(), self.costs).into());
        let mut costs_from = vec![None; record.len() + 1];
        backward.run(
            record,
            Reading {
                from: record.len(),
                is_backward: true,
                ..FORWARD
            },
            self.errors,
            &mut |at, cost| {
                costs_from[at] = Some(cost);
                true
            },
        );
        // What is only a better match with an insertion in front is no start.
        let starts = (0..=record.len()).filter(|at| costs_from[*at].is_some());
        let is_padded = |at: &usize| {
            let next = text::first(&record[*at..])
                .and_then(|(_, bytes)| costs_from[at + bytes]?.checked_add(self.costs.insertion));
            next.is_some() && next == costs_from[*at]
        };
        for at in starts.filter(is_padded).collect::<Vec<_>>() {
            costs_from[at] = None;
        }
        let mut count = 0;
        move |mut from| {
            count += 1;
            let patience = if count > IMPATIENT.0 {
                IMPATIENT.1
            } else {
                usize::MAX
            };
            let end_of = |from: usize| {
                let mut end = from;
                let cost = costs_from[from].expect("a match starts there");
                self.forward().run(
                    record,
                    Reading {
                        from,
                        is_anchored: true,
                        patience,
                        ..FORWARD
                    },
                    cost,
                    &mut |at, _| {
                        end = at;
                        true
                    },
                );
                end
            };
            loop {
                let first = (from..record.len()).find(|at| costs_from[*at].is_some())?;
                let rivals = (first..end_of(first)).filter(|at| costs_from[*at].is_some());
                let start = rivals.min_by_key(|at| costs_from[*at]).unwrap_or(first);
                match start..end_of(start) {
                    span if span.is_empty() => from = start + 1,
                    span => return Some(span),
                }
            }
        }
    }
}

//! Choosing what a filter looks for.
//!
//! Cut k+1 pieces from what every match must contain: k edits leave one of them whole. More
//! generally, give each piece a budget, so that the budgets, each plus one, add up to more than k:
//! one piece then stays within its budget. The estimates here choose between such plans, and affect
//! only speed.

use crate::pattern::{Class, Node};

/// A part of a pattern, which some text matches within `budget` edits.
#[derive(Clone)]
pub(crate) struct Piece {
    pub classes: Vec<Class>,
    pub budget: usize,
}

/// Every match contains one of the pieces.
#[derive(Default)]
pub(crate) struct Plan {
    pub pieces: Vec<Piece>,
    /// The estimated nanoseconds for each byte of text.
    pub cost: f64,
}

/// What a filter can do.
pub(crate) struct Means {
    pub max_edits: usize,
    pub max_budget: usize,
    pub max_classes: usize,
    pub takes: fn(&Class) -> bool,
    /// Of looking for a piece, in nanoseconds for each byte.
    pub cost: fn(&[Class], usize) -> f64,
}

const TERMS_TRIED: usize = 8;
const ALARM_NANOS: f64 = 150.0;

/// How much a class tells, given what came before it.
fn bits(class: &Class) -> f64 {
    let members: u32 = class
        .iter()
        .take(8)
        .map(|(first, last)| last - first + 1)
        .sum();
    let is_common = class
        .iter()
        .take(8)
        .any(|(first, last)| (*first..=*last).contains(&b' '.into()));
    (if is_common { 2.0 } else { 3.3 } - f64::from(members.max(2) / 2).log2() * 0.7).max(0.0)
}

impl Means {
    fn price(&self, classes: &[Class], budget: usize) -> f64 {
        if budget > self.max_budget || budget >= classes.len() {
            return f64::INFINITY;
        }
        let telling = classes.iter().map(bits).sum::<f64>()
            - budget as f64 * (3.3 + (classes.len() as f64).log2() / 2.0);
        (self.cost)(classes, budget) + (-telling).exp2().min(1.0) * ALARM_NANOS
    }

    /// Cuts `count` pieces, and shares out the edits that are then not accounted for.
    fn split(&self, runs: &[Vec<Class>], count: usize, edits: usize) -> Option<Plan> {
        let weights: Vec<f64> = runs.iter().map(|run| run.iter().map(bits).sum()).collect();
        let mut parts = vec![0; runs.len()];
        for _ in 0..count {
            let share = |run: &usize| weights[*run] / (parts[*run] + 1) as f64;
            let has_room = (0..runs.len()).filter(|run| parts[*run] < runs[*run].len());
            let run = has_room.max_by(|a, b| share(a).total_cmp(&share(b)))?;
            parts[run] += 1;
        }
        let mut pieces = Vec::new();
        for (run, parts) in runs.iter().zip(parts) {
            for part in (0..parts)
                .map(|part| &run[run.len() * part / parts..run.len() * (part + 1) / parts])
            {
                pieces.push(Piece {
                    classes: part[..part.len().min(self.max_classes)].to_vec(),
                    budget: 0,
                });
            }
        }
        for _ in count..=edits {
            let raised = |piece: &Piece| self.price(&piece.classes, piece.budget + 1);
            pieces
                .iter_mut()
                .min_by(|a, b| raised(a).total_cmp(&raised(b)))?
                .budget += 1;
        }
        let cost: f64 = pieces
            .iter()
            .map(|piece| self.price(&piece.classes, piece.budget))
            .sum();
        cost.is_finite().then_some(Plan { pieces, cost })
    }

    /// Gathers the runs of classes that every match goes through, and the plans that each do by
    /// themselves.
    fn gather(&self, node: &Node, edits: usize, runs: &mut Vec<Vec<Class>>, plans: &mut Vec<Plan>) {
        match node {
            Node::Class(class) if (self.takes)(class) => {
                return runs.last_mut().expect("one is open").push(class.clone());
            }
            Node::Look(_) => return,
            Node::Sequence(parts) => {
                for part in parts {
                    self.gather(part, edits, runs, plans);
                }
                return;
            }
            Node::Exact(inner) => {
                plans.extend(self.plan(inner, 0));
                return self.gather(inner, edits, runs, &mut Vec::new());
            }
            Node::Either(parts) => plans.extend(
                parts
                    .iter()
                    .map(|part| self.plan(part, edits))
                    .collect::<Option<Plan>>(),
            ),
            Node::Repeated(inner) => plans.extend(self.plan(inner, edits)),
            Node::Class(_) | Node::Optional(_) => {}
        }
        runs.push(Vec::new());
    }

    fn plan(&self, node: &Node, edits: usize) -> Option<Plan> {
        let mut runs = vec![Vec::new()];
        let mut plans = Vec::new();
        self.gather(node, edits, &mut runs, &mut plans);
        runs.retain(|run| !run.is_empty());
        let counts = (edits + 1).div_ceil(self.max_budget + 1)..=edits + 1;
        cheapest(
            plans
                .into_iter()
                .chain(counts.filter_map(|count| self.split(&runs, count, edits))),
        )
    }

    /// For terms that must all match.
    pub fn plan_for(&self, terms: &[Node], edits: usize) -> Option<Plan> {
        cheapest(
            terms
                .iter()
                .take(if edits <= self.max_edits {
                    TERMS_TRIED
                } else {
                    0
                })
                .filter_map(|term| self.plan(term, edits)),
        )
    }
}

fn cheapest(plans: impl Iterator<Item = Plan>) -> Option<Plan> {
    plans.min_by(|a, b| a.cost.total_cmp(&b.cost))
}

/// The plan for any one of several things.
impl FromIterator<Plan> for Plan {
    fn from_iter<I: IntoIterator<Item = Plan>>(plans: I) -> Self {
        plans.into_iter().fold(Self::default(), |mut all, plan| {
            all.pieces.extend(plan.pieces);
            Self {
                cost: all.cost + plan.cost,
                ..all
            }
        })
    }
}

//! Any pattern, at any costs: Wu and Manber's method on Glushkov's automaton.
//!
//! Each class or assertion of the pattern is a *position*, and position 0 is the start. For each
//! cost up to the limit, a set of bits holds the positions that the text so far can have led to.
//! Most positions are followed by the next one, which a shift does for all at once.

use regex_syntax::hir::Look;

use crate::alphabet::Alphabet;
use crate::pattern::{Class, Node};
use crate::{Costs, text};

type Set = Vec<u64>;

pub(crate) struct Automaton {
    alphabet: Alphabet,
    words: usize,
    masks: [Set; 7],
    /// For each position that jumps, all that may follow it.
    follows: Set,
    looks: Vec<(Look, Set)>,
    costs: Costs,
}

#[derive(Clone, Copy)]
enum Mask {
    /// The next position may follow.
    Steps,
    /// It may follow itself.
    Loops,
    Jumps,
    /// It may be substituted or deleted.
    Editable,
    /// A character may be inserted after it.
    Stays,
    /// It is reached only by an insertion. One follows each exact part, within which there are
    /// none.
    Gap,
    Accepts,
}

/// Which way to read, from where, and whether a match must begin there.
#[derive(Clone, Copy)]
pub(crate) struct Reading {
    pub from: usize,
    pub is_backward: bool,
    pub is_anchored: bool,
    /// How many bytes to read on after the end of a match, in the hope of another.
    pub patience: usize,
}

struct Fragment {
    first: Vec<usize>,
    last: Vec<usize>,
    may_be_empty: bool,
}

struct Builder<'a> {
    words: usize,
    positions: usize,
    masks: [Set; 7],
    follows: Set,
    classes: Vec<(usize, &'a Class)>,
    looks: Vec<(Look, Set)>,
}

fn insert(set: &mut [u64], position: usize) {
    set[position / 64] |= 1 << (position % 64);
}

/// Its positions, and about how many of them jump.
fn count(node: &Node) -> (usize, usize) {
    let all = |parts: &[Node]| {
        parts
            .iter()
            .map(count)
            .fold((0, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1))
    };
    let (own, (positions, jumps)) = match node {
        Node::Class(_) | Node::Look(_) => return (1, 0),
        Node::Sequence(parts) => return all(parts),
        Node::Either(parts) => ((0, parts.len()), all(parts)),
        Node::Optional(inner) | Node::Repeated(inner) => ((0, 1), count(inner)),
        Node::Exact(inner) => ((1, 1), count(inner)),
    };
    (own.0 + positions, own.1 + jumps)
}

fn words_for(positions: usize) -> usize {
    [1, 2, 4, 16]
        .into_iter()
        .find(|words| words * 64 >= positions)
        .unwrap_or(64)
}

/// About how many steps a character can take.
pub(crate) fn worst_steps(tree: &Node, errors: u8) -> usize {
    let (positions, jumps) = count(tree);
    (usize::from(errors) + 1) * words_for(positions + 1) * (jumps + 1)
}

impl<'a> Builder<'a> {
    fn position(&mut self, masks: &[Mask]) -> Fragment {
        for mask in masks.iter() {
            insert(&mut self.masks[*mask as usize], self.positions);
        }
        self.positions += 1;
        Fragment {
            first: vec![self.positions - 1],
            last: vec![self.positions - 1],
            may_be_empty: false,
        }
    }

    fn link(&mut self, sources: &[usize], targets: &[usize]) {
        for (source, target) in sources
            .iter()
            .flat_map(|source| targets.iter().map(move |target| (*source, *target)))
        {
            let mask = [Mask::Loops, Mask::Steps]
                .get(target.wrapping_sub(source))
                .copied()
                .unwrap_or(Mask::Jumps);
            insert(&mut self.masks[mask as usize], source);
            insert(&mut self.follows[source * self.words..], target);
        }
    }

    fn join(&mut self, mut before: Fragment, mut after: Fragment) -> Fragment {
        self.link(&before.last, &after.first);
        before
            .first
            .extend(after.first.iter().filter(|_| before.may_be_empty));
        after
            .last
            .extend(before.last.iter().filter(|_| after.may_be_empty));
        Fragment {
            first: before.first,
            last: after.last,
            may_be_empty: before.may_be_empty && after.may_be_empty,
        }
    }

    fn add(&mut self, node: &'a Node, is_exact: bool) -> Fragment {
        let empty = |may_be_empty| Fragment {
            first: Vec::new(),
            last: Vec::new(),
            may_be_empty,
        };
        match node {
            Node::Class(class) => {
                self.classes.push((self.positions, class));
                self.position(if is_exact {
                    &[]
                } else {
                    &[Mask::Editable, Mask::Stays]
                })
            }
            Node::Look(look) => {
                let known = self
                    .looks
                    .iter()
                    .position(|(known, _)| known == look)
                    .unwrap_or_else(|| {
                        self.looks.push((*look, vec![0; self.words]));
                        self.looks.len() - 1
                    });
                insert(&mut self.looks[known].1, self.positions);
                self.position(if is_exact { &[] } else { &[Mask::Stays] })
            }
            Node::Sequence(parts) => parts.iter().fold(empty(true), |before, part| {
                let after = self.add(part, is_exact);
                self.join(before, after)
            }),
            Node::Either(parts) => parts.iter().fold(empty(false), |mut all, part| {
                let one = self.add(part, is_exact);
                all.first.extend(one.first);
                all.last.extend(one.last);
                Fragment {
                    may_be_empty: all.may_be_empty || one.may_be_empty,
                    ..all
                }
            }),
            Node::Optional(inner) => Fragment {
                may_be_empty: true,
                ..self.add(inner, is_exact)
            },
            Node::Repeated(inner) => {
                let fragment = self.add(inner, is_exact);
                self.link(&fragment.last, &fragment.first);
                fragment
            }
            Node::Exact(inner) => {
                let exact = self.add(inner, true);
                let gap = self.position(&[Mask::Gap, Mask::Stays]);
                self.join(
                    exact,
                    Fragment {
                        may_be_empty: true,
                        ..gap
                    },
                )
            }
        }
    }
}

#[inline(always)]
fn combine<const WORDS: usize>(word: impl FnMut(usize) -> u64) -> [u64; WORDS] {
    std::array::from_fn(word)
}

impl Automaton {
    pub fn new(tree: &Node, costs: Costs) -> Self {
        let positions = count(tree).0 + 1;
        let words = words_for(positions);
        let mut builder = Builder {
            words,
            positions: 0,
            masks: std::array::from_fn(|_| vec![0; words]),
            follows: vec![0; positions * words],
            classes: Vec::new(),
            looks: Vec::new(),
        };
        let start = builder.position(&[Mask::Stays]);
        let pattern = builder.add(tree, false);
        let whole = builder.join(start, pattern);
        let Builder {
            mut masks,
            follows,
            classes,
            looks,
            ..
        } = builder;
        for position in whole.last.iter() {
            insert(&mut masks[Mask::Accepts as usize], *position);
        }
        Self {
            alphabet: Alphabet::new(&classes, words),
            words,
            masks,
            follows,
            looks,
            costs,
        }
    }

    /// Tells `ended` of each place where a match ends, with its least cost, for as long as that
    /// returns true.
    pub fn run(
        &self,
        record: &[u8],
        reading: Reading,
        errors: u8,
        ended: &mut dyn FnMut(usize, u8) -> bool,
    ) {
        let levels = usize::from(errors) + 1;
        let is_simple = self.words == 1 && self.looks.is_empty() && self.costs == Costs::default();
        // With the sizes and costs known to the compiler, the usual cases run in registers.
        match (self.words, levels) {
            (_, 1) if is_simple => {
                self.run_in::<1, true>(&mut [Default::default(); 1], record, reading, ended)
            }
            (_, 2) if is_simple => {
                self.run_in::<1, true>(&mut [Default::default(); 2], record, reading, ended)
            }
            (_, 3) if is_simple => {
                self.run_in::<1, true>(&mut [Default::default(); 3], record, reading, ended)
            }
            (_, 4) if is_simple => {
                self.run_in::<1, true>(&mut [Default::default(); 4], record, reading, ended)
            }
            (1, _) => {
                self.run_in::<1, false>(&mut vec![[[0; _]; 2]; levels], record, reading, ended)
            }
            (2, _) => {
                self.run_in::<2, false>(&mut vec![[[0; _]; 2]; levels], record, reading, ended)
            }
            (4, _) => {
                self.run_in::<4, false>(&mut vec![[[0; _]; 2]; levels], record, reading, ended)
            }
            (16, _) => {
                self.run_in::<16, false>(&mut vec![[[0; _]; 2]; levels], record, reading, ended)
            }
            _ => self.run_in::<64, false>(&mut vec![[[0; _]; 2]; levels], record, reading, ended),
        }
    }

    /// Each of the `levels` has the positions that are reached at its cost, and those that may
    /// follow them.
    #[inline(always)]
    fn run_in<const WORDS: usize, const IS_SIMPLE: bool>(
        &self,
        levels: &mut [[[u64; WORDS]; 2]],
        record: &[u8],
        Reading {
            from: mut at,
            is_backward,
            is_anchored,
            patience,
        }: Reading,
        ended: &mut dyn FnMut(usize, u8) -> bool,
    ) {
        let [steps, loops, jumps, editable, stays, gap, accepts]: [[u64; WORDS]; 7] =
            self.masks.each_ref().map(|mask| mask.as_chunks().0[0]);
        let Costs {
            insertion,
            deletion,
            substitution,
        } = if IS_SIMPLE {
            Costs::default()
        } else {
            self.costs
        };
        let nothing = [[0; WORDS]; 2];
        let rows = self.follows.as_chunks::<WORDS>().0;
        let cheaper = |levels: &[_], level: usize, cost: u8| {
            level
                .checked_sub(cost.into())
                .map_or(nothing, |level| levels[level])
        };
        let follow = |set: &[u64; WORDS]| {
            let carry = |word: usize| {
                word.checked_sub(1)
                    .map_or(0, |lower| (set[lower] & steps[lower]) >> 63)
            };
            let mut next = combine(|word| {
                (set[word] & steps[word]) << 1 | carry(word) | set[word] & loops[word]
            });
            for word in 0..WORDS {
                let mut jumping = set[word] & jumps[word];
                while jumping != 0 {
                    let row = &rows[word * 64 + jumping.trailing_zeros() as usize];
                    next = combine::<WORDS>(|word| next[word] | row[word]);
                    jumping = jumping & (jumping - 1);
                }
            }
            next
        };
        let meets = |a: &[u64; WORDS], b: &[u64; WORDS]| {
            (0..WORDS).fold(0, |any, word| any | a[word] & b[word]) != 0
        };
        let mut start = 1;
        let mut last_end = None;
        loop {
            let mut holding = [0; WORDS];
            for (_, set) in self
                .looks
                .iter()
                .filter(|(look, _)| !IS_SIMPLE && text::holds(*look, record, at))
            {
                holding = combine(|word| holding[word] | set[word]);
            }
            // What is reached without reading: by a deletion, or by an assertion that holds here.
            for level in 0..levels.len() {
                let [_, deleted] = cheaper(levels, level, deletion);
                let mut reached =
                    combine(|word| levels[level][0][word] | deleted[word] & editable[word]);
                reached[0] |= start;
                let mut next = follow(&reached);
                while !IS_SIMPLE && meets(&next, &combine(|word| holding[word] & !reached[word])) {
                    reached = combine(|word| reached[word] | next[word] & holding[word]);
                    next = follow(&reached);
                }
                levels[level] = [reached, next];
            }
            let [widest, _] = levels[levels.len() - 1];
            if meets(&widest, &accepts) {
                let cost = levels
                    .iter()
                    .filter(|[reached, _]| !meets(reached, &accepts))
                    .count();
                if !ended(at, cost as u8) {
                    return;
                }
                last_end = Some(at);
            } else if last_end.is_some_and(|end| at.abs_diff(end) > patience) {
                return;
            }
            let read = if is_backward {
                text::last(&record[..at])
            } else {
                text::first(&record[at..])
            };
            let Some((symbol, bytes)) = read.filter(|_| !is_anchored || meets(&widest, &widest))
            else {
                return;
            };
            at = if is_backward { at - bytes } else { at + bytes };
            start = u64::from(!is_anchored);
            let takes = self.alphabet.set::<WORDS>(symbol);
            for level in (0..levels.len()).rev() {
                let [_, next] = levels[level];
                let [_, substituted] = cheaper(levels, level, substitution);
                let [stayed, left] = cheaper(levels, level, insertion);
                levels[level][0] = combine(|word| {
                    let inserted = stayed[word] & stays[word] | left[word] & gap[word];
                    next[word] & takes[word] | substituted[word] & editable[word] | inserted
                });
            }
        }
    }
}

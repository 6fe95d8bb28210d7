//! Generated patterns and texts, against the textbook table.

use annal_matcher::{Costs, Extent, Matcher, Query, Search};
use fastrand::Rng;

use crate::{for_seeds, grep};

/// Stands for a byte that is not UTF-8.
const BAD: char = '\u{fffd}';
const FAR: u32 = 1 << 20;

enum Part {
    OneOf(Vec<char>),
    NoneOf(char),
    AnyRun,
    Start,
    End,
    Boundary,
    Either(Vec<Part>, Vec<Part>),
    Repeat(Vec<Part>, usize, Option<usize>),
    Exact(Vec<Part>),
}

fn bytes(text: &str) -> Vec<u8> {
    text.split(BAD)
        .map(str::as_bytes)
        .collect::<Vec<_>>()
        .join(&0xff)
}

fn spell(parts: &[Part]) -> String {
    let one = |part: &Part| match part {
        Part::OneOf(letters) if letters.len() == 1 => letters[0].to_string(),
        Part::OneOf(letters) => format!("[{}]", String::from_iter(letters)),
        Part::NoneOf(letter) => format!("[^{letter}]"),
        Part::AnyRun => "#".into(),
        Part::Start => "^".into(),
        Part::End => "$".into(),
        Part::Boundary => r"\b".into(),
        Part::Either(a, b) => format!("({}|{})", spell(a), spell(b)),
        Part::Repeat(inner, min, max) => {
            format!(
                "({}){{{min},{}}}",
                spell(inner),
                max.map_or(String::new(), |max| max.to_string())
            )
        }
        Part::Exact(inner) => format!("<{}>", spell(inner)),
    };
    parts.iter().map(one).collect()
}

/// A row has, for each place in the text, the least cost of matching the pattern so far up to
/// there.
struct Table<'a> {
    text: &'a [char],
    query: &'a Query,
}

impl Table<'_> {
    fn is_word(&self, at: usize) -> bool {
        self.text
            .get(at)
            .is_some_and(|letter| letter.is_alphanumeric())
    }

    fn inserting(&self, mut row: Vec<u32>, is_exact: bool) -> Vec<u32> {
        for at in (1..row.len()).filter(|_| !is_exact) {
            row[at] = row[at].min(row[at - 1] + u32::from(self.query.costs.insertion));
        }
        row
    }

    fn only(&self, row: &[u32], holds: impl Fn(usize) -> bool) -> Vec<u32> {
        (0..row.len())
            .map(|at| if holds(at) { row[at] } else { FAR })
            .collect()
    }

    fn after(&self, parts: &[Part], mut row: Vec<u32>, is_exact: bool) -> Vec<u32> {
        let least =
            |a: &[u32], b: &[u32]| a.iter().zip(b).map(|(a, b)| *a.min(b)).collect::<Vec<_>>();
        let same = |a: char, b: char| {
            a == b || (self.query.ignores_case && a.to_lowercase().eq(b.to_lowercase()))
        };
        let price = |cost: u8| if is_exact { FAR } else { cost.into() };
        for part in parts {
            let class = |takes: &dyn Fn(char) -> bool| {
                let read = |at: usize| {
                    row[at]
                        + if takes(self.text[at]) {
                            0
                        } else {
                            price(self.query.costs.substitution)
                        }
                };
                (0..row.len())
                    .map(|at| {
                        (row[at] + price(self.query.costs.deletion))
                            .min(at.checked_sub(1).map_or(FAR, read))
                    })
                    .collect()
            };
            let next = match part {
                Part::OneOf(letters) => {
                    class(&|found| letters.iter().any(|letter| same(*letter, found)))
                }
                Part::NoneOf(letter) => class(&|found| !same(*letter, found)),
                Part::AnyRun => (0..row.len())
                    .map(|at| *row[..=at].iter().min().unwrap())
                    .collect(),
                Part::Start => self.only(&row, |at| at == 0),
                Part::End => self.only(&row, |at| at == self.text.len()),
                Part::Boundary => self.only(&row, |at| {
                    self.is_word(at) != self.is_word(at.wrapping_sub(1))
                }),
                Part::Either(a, b) => least(
                    &self.after(a, row.clone(), is_exact),
                    &self.after(b, row, is_exact),
                ),
                Part::Exact(inner) => self.after(inner, row, true),
                Part::Repeat(inner, min, max) => {
                    let mut row = (0..*min).fold(row, |row, _| self.after(inner, row, is_exact));
                    for _ in *min..max.unwrap_or(usize::MAX) {
                        let next = least(&row, &self.after(inner, row.clone(), is_exact));
                        if std::mem::replace(&mut row, next) == row {
                            break;
                        }
                    }
                    row
                }
            };
            row = self.inserting(next, is_exact);
        }
        row
    }

    /// Of a match from where `starts` to where `ends`.
    fn cost(
        &self,
        parts: &[Part],
        starts: impl Fn(usize) -> bool,
        ends: impl Fn(usize) -> bool,
    ) -> u32 {
        let may = |at: usize, outside: usize, edge: usize| match self.query.extent {
            Extent::Anything => true,
            Extent::Words => !self.is_word(outside),
            Extent::Record => at == edge,
        };
        let row = self.only(&vec![0; self.text.len() + 1], |at| {
            starts(at) && may(at, at.wrapping_sub(1), 0)
        });
        let row = self.after(parts, self.inserting(row, false), false);
        self.only(&row, |at| ends(at) && may(at, at, self.text.len()))
            .into_iter()
            .min()
            .unwrap()
    }
}

fn pattern(rng: &mut Rng, letters: &[char], length: usize, oddness: u32) -> Vec<Part> {
    let letter = |rng: &mut Rng| *rng.choice(letters).unwrap();
    let proper = |rng: &mut Rng| {
        Some(letter(rng))
            .filter(|letter| *letter != BAD)
            .unwrap_or('a')
    };
    let inner = |rng: &mut Rng| {
        let length = rng.usize(1..6);
        pattern(rng, letters, length, oddness / 2)
    };
    let part = |_| match if rng.u32(..100) < oddness {
        rng.u8(..11)
    } else {
        99
    } {
        0 | 1 => Part::OneOf(vec![proper(rng), proper(rng)]),
        2 => Part::NoneOf(proper(rng)),
        3 => Part::AnyRun,
        4 => [Part::Start, Part::End, Part::Boundary, Part::Boundary]
            .into_iter()
            .nth(rng.usize(..4))
            .unwrap(),
        5 | 6 => Part::Either(inner(rng), inner(rng)),
        7 | 8 => Part::Repeat(
            inner(rng),
            rng.usize(..3),
            rng.bool().then(|| rng.usize(2..4)),
        ),
        9 | 10 => Part::Exact(inner(rng)),
        _ => Part::OneOf(vec![letter(rng)]),
    };
    (0..length).map(part).collect()
}

fn example(rng: &mut Rng, parts: &[Part], letters: &[char], out: &mut Vec<char>) {
    for part in parts {
        match part {
            Part::OneOf(own) => out.push(*rng.choice(own).unwrap()),
            Part::NoneOf(_) => out.push(*rng.choice(letters).unwrap()),
            Part::AnyRun => out.extend((0..rng.usize(..5)).map(|_| rng.choice(letters).unwrap())),
            Part::Start | Part::End | Part::Boundary => {}
            Part::Either(a, b) => {
                let side = if rng.bool() { a } else { b };
                example(rng, side, letters, out)
            }
            Part::Repeat(inner, min, max) => {
                for _ in 0..rng.usize(*min..=max.unwrap_or(3)) {
                    example(rng, inner, letters, out);
                }
            }
            Part::Exact(inner) => example(rng, inner, letters, out),
        }
    }
}

#[test]
fn every_path_agrees_with_the_table() {
    for_seeds(600, |rng| {
        let letters = rng
            .choice([
                "acgt",
                "abcdefghijklmnopqrstuvwxyz ",
                "abkABK 1",
                "aбвГгé東𝄞 ",
                "ab\u{fffd}é ",
            ])
            .unwrap();
        let letters: Vec<char> = letters.chars().collect();
        let length = if rng.u8(..) == 0 {
            1100
        } else {
            rng.choice([1, 3, 5, 7, 7, 12, 12, 15, 33, 64, 70, 140, 260])
                .unwrap()
        };
        let oddness = rng
            .choice([0, 0, 10, 30])
            .unwrap()
            .min(20_000 / length as u32);
        let counts = rng
            .choice([(1, 1), (1, 1), (1, 1), (2, 2), (12, 1)])
            .unwrap();
        let counts = if length > 64 { (1, 1) } else { counts };
        let choices: Vec<Vec<_>> = (0..counts.0)
            .map(|_| {
                (0..counts.1)
                    .map(|_| pattern(rng, &letters, length, oddness))
                    .collect()
            })
            .collect();
        let spelt: Vec<String> = choices
            .iter()
            .map(|terms| {
                terms
                    .iter()
                    .map(|term| spell(term))
                    .collect::<Vec<_>>()
                    .join(";")
            })
            .collect();
        let weighted = Costs {
            insertion: rng.u8(1..4),
            deletion: rng.u8(1..4),
            substitution: rng.u8(1..4),
        };
        let query = Query {
            patterns: if rng.bool() {
                vec![bytes(&spelt.join(","))]
            } else {
                spelt.iter().map(|one| bytes(one)).collect()
            },
            ignores_case: rng.u8(..4) == 0,
            extent: rng
                .choice([
                    Extent::Anything,
                    Extent::Anything,
                    Extent::Anything,
                    Extent::Words,
                    Extent::Record,
                ])
                .unwrap(),
            errors: rng.choice([0, 1, 1, 2, 2, 3, 3, 5, 9]).unwrap(),
            costs: if rng.u8(..3) == 0 {
                weighted
            } else {
                Costs::default()
            },
            ..Query::default()
        };
        let matcher = Matcher::new(&query).unwrap();
        let mut text = Vec::new();
        let mut expected = Vec::new();
        for number in 1..=if length > 64 { 6 } else { 30 } {
            let mut line = Vec::new();
            for term in rng.choice(&choices).unwrap() {
                line.extend(
                    (0..rng.usize(..40).saturating_sub(15)).map(|_| rng.choice(&letters).unwrap()),
                );
                example(rng, term, &letters, &mut line);
            }
            for _ in 0..rng.u8(..=query.errors + 2) {
                let at = rng.usize(..=line.len());
                line.splice(
                    at..line.len().min(at + rng.usize(..2)),
                    rng.choice(&letters).filter(|_| rng.bool()).copied(),
                );
            }
            line.extend(
                (0..rng.usize(..20).saturating_sub(10)).map(|_| rng.choice(&letters).unwrap()),
            );
            let table = Table {
                text: &line,
                query: &query,
            };
            let shown = String::from_iter(&line);
            let costs = choices.iter().map(|terms| {
                terms
                    .iter()
                    .map(|term| table.cost(term, |_| true, |_| true))
                    .max()
                    .unwrap()
            });
            let cost = costs.min().filter(|cost| *cost <= query.errors.into());
            let record = bytes(&shown);
            assert_eq!(
                matcher.errors_in(&record).map(u32::from),
                cost,
                "{spelt:?} in {shown:?}: {query:?}"
            );
            let place = |offset: usize| String::from_utf8_lossy(&record[..offset]).chars().count();
            for (start, end) in matcher
                .spans(&record)
                .into_iter()
                .map(|span| (place(span.start), place(span.end)))
            {
                let costs = choices
                    .iter()
                    .flatten()
                    .map(|term| table.cost(term, |at| at == start, |at| at == end));
                assert!(
                    costs.min() <= Some(query.errors.into()),
                    "{spelt:?} at {start}..{end} of {shown:?}: {query:?}"
                );
            }
            expected.extend(cost.map(|_| format!("{number}:{shown}")));
            text.extend(record.iter().chain(if rng.u8(..8) == 0 {
                &b"\r\n"[..]
            } else {
                b"\n"
            }));
        }
        assert_eq!(
            grep(Search::new(&matcher), &text, None),
            expected,
            "{spelt:?}: {query:?}"
        );
    });
}

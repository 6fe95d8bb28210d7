//! Skipping the text that cannot match.

use std::collections::{BTreeMap, BTreeSet};

use aho_corasick::{AhoCorasick, MatchKind, packed};
use memchr::memmem;

use crate::pattern::{Class, Node};
use crate::plan::{Means, Piece, Plan};
use crate::sieve::{self, Sieve};
use crate::text::{Symbol, bytes_of};

/// With more choices than this, a record is tried only against those whose pieces it has.
const FEW_CHOICES: usize = 8;
const MAX_SPELLINGS: usize = 16;
/// What an automaton costs for each byte.
const UNFILTERED_NANOS: f64 = 3.0;

const WHOLE_PIECES: Means = Means {
    max_edits: 255,
    max_budget: 0,
    max_classes: 16,
    takes: |class| (1..=4).contains(&members(class).take(5).count()),
    cost: |classes, _| {
        0.01 + if classes.iter().any(|class| members(class).count() > 1) {
            0.5
        } else {
            0.0
        }
    },
};

pub(crate) struct Filter {
    finder: Finder,
    owners: Option<Owners>,
}

enum Finder {
    Everything,
    /// These two pick their vector instructions at run time.
    String(Box<memmem::Finder<'static>>),
    FewStrings(packed::Searcher),
    Strings(AhoCorasick),
    Sieve(Sieve),
}

/// Which choices may match a record.
struct Owners {
    strings: AhoCorasick,
    of_string: Vec<Vec<usize>>,
    without_pieces: Vec<usize>,
}

fn members(class: &Class) -> impl Iterator<Item = Symbol> {
    class.iter().flat_map(|(first, last)| *first..=*last)
}

/// The ways to write a piece, or as much of its start as has few. With `folds`, ASCII is in lower
/// case.
fn spellings(piece: &Piece, folds: bool) -> Vec<Vec<u8>> {
    let mut spellings = vec![Vec::new()];
    for class in &piece.classes {
        let mut ends: Vec<_> = members(class)
            .map(bytes_of)
            .map(|end| if folds { end.to_ascii_lowercase() } else { end })
            .collect();
        ends.sort();
        ends.dedup();
        if spellings.len() * ends.len() > MAX_SPELLINGS {
            break;
        }
        spellings = spellings
            .iter()
            .flat_map(|start| ends.iter().map(move |end| [&start[..], end].concat()))
            .collect();
    }
    spellings
}

impl Filter {
    pub fn new(choices: &[Vec<Node>], edits: usize) -> Self {
        let plans = |means: &'static Means| {
            choices
                .iter()
                .map(move |terms| means.plan_for(terms, edits))
        };
        let mut owned = BTreeMap::<Vec<u8>, Vec<usize>>::new();
        let mut without_pieces = Vec::new();
        let whole: Vec<Option<Plan>> = plans(&WHOLE_PIECES).collect();
        let has_both_cases = |class: &Class| {
            members(class)
                .filter(|member| (member | 0x20).wrapping_sub(0x61) < 26)
                .count()
                > 1
        };
        let folds = whole
            .iter()
            .flatten()
            .flat_map(|plan| &plan.pieces)
            .flat_map(|piece| &piece.classes)
            .any(has_both_cases);
        for (choice, plan) in whole.iter().enumerate() {
            if plan.is_none() {
                without_pieces.push(choice);
            }
            for string in plan
                .iter()
                .flat_map(|plan| &plan.pieces)
                .flat_map(|piece| spellings(piece, folds))
            {
                let owners = owned.entry(string).or_default();
                if owners.last() != Some(&choice) {
                    owners.push(choice);
                }
            }
        }
        let (strings, of_string): (Vec<_>, Vec<_>) = owned.into_iter().unzip();
        let build = |kind| {
            AhoCorasick::builder()
                .prefilter(false)
                .match_kind(kind)
                .ascii_case_insensitive(folds)
                .build(&strings)
                .ok()
        };
        let strings_cost = whole
            .iter()
            .map(|plan| plan.as_ref().map_or(f64::INFINITY, |plan| plan.cost))
            .sum::<f64>();
        let is_few = choices.len() <= FEW_CHOICES;
        let unfiltered_cost = UNFILTERED_NANOS * choices.len() as f64;
        let sieved = is_few
            .then(|| plans(&sieve::MEANS).collect::<Option<Plan>>())
            .flatten();
        // A pattern that is not ASCII is likely to be looked for in text that is not, where the
        // sieve lets all through.
        let is_ascii = strings.iter().all(|string| string.is_ascii()) || folds;
        let sieved =
            sieved.filter(|plan| is_ascii && plan.cost < strings_cost.min(4.0 * unfiltered_cost));
        let by_strings = || {
            let few = || {
                packed::Searcher::new(&strings)
                    .filter(|_| !folds)
                    .map(Finder::FewStrings)
            };
            match &strings[..] {
                _ if strings_cost >= 4.0 * unfiltered_cost => None,
                [only] if !folds => Some(Finder::String(
                    memmem::Finder::new(only).into_owned().into(),
                )),
                _ => few().or_else(|| build(MatchKind::LeftmostFirst).map(Finder::Strings)),
            }
        };
        let finder = sieved
            .and_then(|plan| Sieve::new(&plan.pieces))
            .map(Finder::Sieve)
            .or_else(by_strings);
        let owners = (!is_few).then(|| build(MatchKind::Standard)).flatten();
        Self {
            finder: finder.unwrap_or(Finder::Everything),
            owners: owners.map(|strings| Owners {
                strings,
                of_string,
                without_pieces,
            }),
        }
    }

    /// `None` stands for all.
    pub fn choices_in(&self, record: &[u8]) -> Option<Vec<usize>> {
        let Owners {
            strings,
            of_string,
            without_pieces,
        } = self.owners.as_ref()?;
        let mut found = BTreeSet::new();
        for string in strings.find_overlapping_iter(record) {
            found.insert(string.pattern().as_usize());
        }
        let choices: BTreeSet<_> = found
            .into_iter()
            .flat_map(|string| &of_string[string])
            .chain(without_pieces)
            .collect();
        Some(choices.into_iter().copied().collect())
    }

    /// Gives a function from the start of a record to a byte of the next record that may match.
    pub fn on<'a>(&'a self, text: &'a [u8]) -> impl Fn(usize) -> Option<usize> {
        let alarms = if let Finder::Sieve(sieve) = &self.finder {
            sieve.scan(text)
        } else {
            Vec::new()
        };
        move |from| {
            let found = match &self.finder {
                Finder::Everything => from,
                Finder::String(string) => from + string.find(&text[from..])?,
                Finder::FewStrings(strings) => from + strings.find(&text[from..])?.start(),
                Finder::Strings(strings) => from + strings.find(&text[from..])?.start(),
                Finder::Sieve(sieve) => {
                    let word = from / sieve.stride();
                    let bit = from % sieve.stride();
                    match alarms.get(word)? >> bit {
                        0 => {
                            let word = word
                                + 1
                                + alarms[word + 1..].iter().position(|alarms| *alarms != 0)?;
                            word * sieve.stride() + alarms[word].trailing_zeros() as usize
                        }
                        rest => from + rest.trailing_zeros() as usize,
                    }
                }
            };
            (found < text.len()).then_some(found)
        }
    }
}

#[test]
fn each_finder_is_chosen_where_it_pays() {
    let finder = |pattern: &str, errors| {
        let query = crate::Query {
            patterns: vec![pattern.into()],
            errors,
            ..Default::default()
        };
        match crate::Matcher::new(&query).unwrap().filter.finder {
            Finder::Everything => "none",
            Finder::String(_) | Finder::FewStrings(_) | Finder::Strings(_) => "strings",
            Finder::Sieve(_) => "sieve",
        }
    };
    let chosen = [
        ("lantern", 0),
        ("достопримечательность", 2),
        ("lantern", 2),
        ("ope[mn]ed#door", 3),
        ("abc", 3),
        ("a*", 0),
    ];
    assert_eq!(
        chosen.map(|(pattern, errors)| finder(pattern, errors)),
        ["strings", "strings", "sieve", "sieve", "none", "none"]
    );
}

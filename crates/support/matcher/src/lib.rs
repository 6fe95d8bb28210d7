//! Finds patterns in text despite errors.
//!
//! A *filter* skips to where a match may be, and a bit-parallel *automaton* then decides about that
//! record. The filter may raise false alarms, and never misses. An index of the text was rejected:
//! it would have to be sealed, thinned and forgotten with the history, and a scan runs about as
//! fast as the text can be read.

mod alphabet;
mod automaton;
mod blocks;
mod digest;
mod filter;
mod lanes;
mod myers;
mod pattern;
mod plan;
mod report;
mod search;
mod sieve;
mod summary;
mod term;
mod text;

use std::ops::Range;

use regex_automata::meta::Regex;
use serde::{Deserialize, Serialize};

pub use blocks::decoded;
pub use digest::Digest;
pub use pattern::PatternError;
pub use report::{Event, Record};
pub use search::{Flow, Search, Source, Stop};
pub use summary::Summary;

use filter::Filter;
use term::Term;

/// For one character of text.
const MAX_STEPS: usize = 1 << 18;

/// What to look for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Query {
    /// A record matches if any of them does.
    pub patterns: Vec<Vec<u8>>,
    pub syntax: Syntax,
    pub ignores_case: bool,
    pub extent: Extent,
    /// The most that the edits in a match may cost.
    pub errors: u8,
    pub costs: Costs,
    /// Without one, a record is a line.
    pub delimiter: Option<Delimiter>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Syntax {
    /// Regular expressions, with `#`, `<…>`, `;` and `,`.
    #[default]
    Full,
    Literal,
    /// `*`, `?`, `[…]` and `{a,b}`.
    Glob,
    /// Likewise, except that only `**` matches across a `/`.
    PathGlob,
}

/// What a match must cover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Extent {
    #[default]
    Anything,
    Words,
    Record,
}

/// Of a character that the text has in excess, lacks, or has in place of another. Each is at least
/// 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Costs {
    pub insertion: u8,
    pub deletion: u8,
    pub substitution: u8,
}

impl Default for Costs {
    fn default() -> Self {
        Self {
            insertion: 1,
            deletion: 1,
            substitution: 1,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delimiter {
    pub regex: String,
    /// Whether it belongs to the record before it.
    pub ends_record: bool,
}

pub struct Matcher {
    /// A record matches if all the terms of one of these do.
    choices: Vec<Vec<Term>>,
    filter: Filter,
    delimiter: Option<(Regex, bool)>,
    wants_returns: bool,
}

impl Matcher {
    pub fn new(query: &Query) -> Result<Self, PatternError> {
        let trees = pattern::parse(query)?;
        let Costs {
            insertion,
            deletion,
            substitution,
        } = query.costs;
        if trees
            .iter()
            .flatten()
            .any(|tree| automaton::worst_steps(tree, query.errors) > MAX_STEPS)
        {
            return Err(PatternError::whole(
                "the pattern has too many optional parts for that many errors",
            ));
        }
        let wants_returns = query.patterns.iter().any(|pattern| {
            pattern.contains(&b'\r')
                || (query.syntax == Syntax::Full && pattern.windows(2).any(|pair| pair == br"\r"))
        });
        let edits = query
            .errors
            .checked_div(insertion.min(deletion).min(substitution));
        let filter = Filter::new(
            &trees,
            edits
                .ok_or_else(|| PatternError::whole("an edit costs at least 1"))?
                .into(),
        );
        let term = |tree| Term::new(tree, query.errors, query.costs);
        let choices = trees
            .into_iter()
            .map(|terms| terms.into_iter().map(term).collect())
            .collect();
        Ok(Self {
            choices,
            filter,
            wants_returns,
            delimiter: query
                .delimiter
                .as_ref()
                .map(pattern::parse_delimiter)
                .transpose()?,
        })
    }

    /// Matches a whole name or path against any of some globs.
    pub fn of_globs(syntax: Syntax, patterns: Vec<Vec<u8>>) -> Result<Self, PatternError> {
        Self::new(&Query {
            patterns,
            syntax,
            extent: Extent::Record,
            ..Query::default()
        })
    }

    fn likely_in<'a>(&'a self, record: &[u8]) -> impl Iterator<Item = &'a [Term]> + use<'a> {
        let few = self.filter.choices_in(record);
        let all = if few.is_some() {
            0..0
        } else {
            0..self.choices.len()
        };
        all.chain(few.into_iter().flatten())
            .map(|choice| &self.choices[choice][..])
    }

    pub fn is_match(&self, record: &[u8]) -> bool {
        self.likely_in(record)
            .any(|terms| terms.iter().all(|term| term.is_in(record)))
    }

    /// The least [`Query::errors`] with which the record would still match.
    pub fn errors_in(&self, record: &[u8]) -> Option<u8> {
        let worst = |terms: &[Term]| {
            terms
                .iter()
                .try_fold(0, |worst, term| Some(term.errors_in(record)?.max(worst)))
        };
        self.likely_in(record).filter_map(worst).min()
    }

    /// The parts of a record that match best, in order and apart.
    pub fn spans(&self, record: &[u8]) -> Vec<Range<usize>> {
        let matching = self
            .likely_in(record)
            .filter(|terms| terms.iter().all(|term| term.is_in(record)));
        let mut terms: Vec<_> = matching
            .flatten()
            .map(|term| term.spans(record))
            .map(|mut next| (next(0), next))
            .collect();
        let mut spans = Vec::new();
        while let Some(span) = terms
            .iter()
            .filter_map(|(span, _)| span.clone())
            .min_by_key(|span| (span.start, usize::MAX - span.end))
        {
            let overtaken = terms
                .iter_mut()
                .filter(|(own, _)| own.as_ref().is_some_and(|own| own.start < span.end));
            for (own, next) in overtaken {
                *own = next(span.end);
            }
            spans.push(span);
        }
        spans
    }

    /// What of a record is matched against: all but its line endings, unless a pattern asks for a
    /// carriage return.
    pub fn text_of<'a>(&self, mut record: &'a [u8]) -> &'a [u8] {
        loop {
            let line = record.strip_suffix(b"\n").unwrap_or(record);
            record = line
                .strip_suffix(b"\r")
                .filter(|_| !self.wants_returns)
                .unwrap_or(line);
            if !record.ends_with(b"\n") {
                return record;
            }
        }
    }
}

/// The values of [`Query::errors`] to try in turn when looking for the best match. Few errors are
/// much quicker to find.
pub fn rising_errors(most: u8) -> impl Iterator<Item = u8> {
    [0, 1, 2, 3, 6, 12, 24, 64]
        .into_iter()
        .filter(move |errors| *errors < most)
        .chain([most])
}

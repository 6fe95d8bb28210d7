//! Patterns as the commands take them.

use annal_matcher::{Extent, Matcher, Query, Syntax};
use unicode_normalization::UnicodeNormalization;

use crate::{Failure, Result};

pub fn compile(query: &Query) -> Result<Matcher> {
    Matcher::new(query).map_err(|error| {
        let pattern = error
            .pattern
            .map(|number| String::from_utf8_lossy(&query.patterns[number]));
        let shown = pattern
            .filter(|pattern| pattern.len() <= 200)
            .map_or(String::new(), |pattern| format!(" of `{pattern}`"));
        match (error.position, query.syntax) {
            (None, _) => Failure::new(error, "see --help"),
            (_, Syntax::Full) => Failure::new(
                format!("{error}{shown}"),
                r"-F takes a pattern as plain text, and \ does that for one sign",
            ),
            _ => Failure::new(
                format!("{error}{shown}"),
                r"put \ before a sign that stands for itself",
            ),
        }
    })
}

/// For names, whose accents some systems compose and others do not.
pub fn in_each_form(patterns: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    for pattern in patterns {
        // Taken apart, an accent would be a member of its own in a class.
        let text = str::from_utf8(&pattern)
            .ok()
            .filter(|text| !text.contains('['));
        let others = text.map(|text| {
            [text.nfc().collect::<String>(), text.nfd().collect()].map(String::into_bytes)
        });
        let others: Vec<_> = others
            .into_iter()
            .flatten()
            .filter(|other| *other != pattern)
            .collect();
        all.extend([pattern].into_iter().chain(others));
    }
    all
}

/// Which files to search, by their names.
pub struct Names {
    include: Option<Matcher>,
    exclude: Matcher,
}

impl Names {
    pub fn new(include: &[Vec<u8>], exclude: &[Vec<u8>]) -> Result<Self> {
        let globs = |globs: &[Vec<u8>]| {
            compile(&Query {
                patterns: globs.to_vec(),
                syntax: Syntax::Glob,
                extent: Extent::Record,
                ..Query::default()
            })
        };
        Ok(Self {
            include: (!include.is_empty()).then(|| globs(include)).transpose()?,
            exclude: globs(exclude)?,
        })
    }

    pub fn take(&self, name: &[u8]) -> bool {
        self.include
            .as_ref()
            .is_none_or(|include| include.is_match(name))
            && !self.exclude.is_match(name)
    }
}

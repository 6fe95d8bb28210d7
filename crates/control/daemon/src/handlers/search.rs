//! Searching names.

use annal_api::commands::{Find, Found, Where};
use annal_api::{Failure, Result, patterns};
use annal_fs::Kind;
use annal_matcher::Matcher;
use annal_volume::Verdict;

use crate::{Context, Handle, Replies};

const PATHS_PER_REPLY: usize = 256;
const MAX_WORDS: usize = 64;

/// Sends the paths that `search` offers, many to a reply.
fn in_batches(
    replies: &Replies<Found>,
    search: impl FnOnce(&mut dyn FnMut(Vec<u8>, bool) -> bool) -> annal_volume::Result<()>,
) -> Result<()> {
    let mut found = Vec::new();
    search(&mut |path, is_gone| {
        found.push((path, is_gone));
        found.len() < PATHS_PER_REPLY || replies.send(Found(std::mem::take(&mut found)))
    })?;
    replies.send(Found(found));
    Ok(())
}

impl Handle for Find {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let matcher = patterns::compile(&self.pattern)?;
        let files = context.files()?;
        in_batches(replies, |offer| {
            if self.history {
                return files.names().find_ever(
                    &context.caller,
                    &self.path,
                    &|name| matcher.is_match(name),
                    offer,
                );
            }
            let judge = &mut |_: &[u8], name: &[u8], _| {
                if matcher.is_match(name) {
                    Verdict::Take
                } else {
                    Verdict::Pass
                }
            };
            files
                .names()
                .find(&context.caller, &self.path, judge, &mut |path| {
                    offer(path, false)
                })
        })
    }
}

impl Handle for Where {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        if self.words.len() > MAX_WORDS {
            return Err(Failure::new(
                format!("it takes at most {MAX_WORDS} words"),
                "give fewer",
            ));
        }
        let words = self
            .words
            .into_iter()
            .map(matcher_of_word)
            .collect::<Result<Vec<_>>>()?;
        let judge = &mut |above: &[u8], name: &[u8], kind| {
            let has_all = kind == Kind::Folder
                && words
                    .iter()
                    .all(|word| word.is_match(name) || word.is_match(above));
            if has_all {
                Verdict::TakeAlone
            } else {
                Verdict::Pass
            }
        };
        let files = context.files()?;
        in_batches(replies, |offer| {
            files
                .names()
                .find(&context.caller, &self.path, judge, &mut |path| {
                    offer(path, false)
                })
        })
    }
}

fn matcher_of_word(word: Vec<u8>) -> Result<Matcher> {
    patterns::compile(&annal_matcher::Query {
        patterns: patterns::in_each_form(vec![word]),
        syntax: annal_matcher::Syntax::Literal,
        ignores_case: true,
        ..Default::default()
    })
}

//! Answering about names, and passing on the other questions about finding and watching.

use annal_fs::Kind;
use annal_matcher::Matcher;
use annal_volume::{Files, Verdict};

use super::{Asker, grep, live};
use crate::control::{Replies, Reply, SearchQuery};
use crate::failure::{Failure, Result};
use crate::patterns;

const PATHS_PER_REPLY: usize = 256;
const MAX_WORDS: usize = 64;

pub fn answer(asker: &Asker, files: &Files, mut query: SearchQuery, replies: Replies) -> Result<()> {
    if let Some(path) = query.path() {
        let names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
        *path = names.flat_map(|name| b"/".iter().chain(name)).copied().collect();
    }
    let (caller, mut found) = (&asker.caller, Vec::new());
    let mut offer = |path, is_gone| {
        found.push((path, is_gone));
        found.len() < PATHS_PER_REPLY || replies(Reply::Found(std::mem::take(&mut found)))
    };
    match query {
        SearchQuery::Grep { path, order } => return grep::answer(asker, files, &path, &order, replies),
        SearchQuery::Watch { path, cursor, existing } => {
            return live::watch(asker, files.names().feed(caller, &path, cursor.as_deref(), existing)?, replies);
        }
        SearchQuery::Trace => return live::trace(asker, files, replies),
        SearchQuery::Top { period } => return live::top(asker, files, period, replies),
        SearchQuery::Find { path, pattern, history: true } => {
            let matcher = patterns::compile(&pattern)?;
            files.names().find_ever(caller, &path, &|name| matcher.is_match(name), &mut offer)?
        }
        SearchQuery::Find { path, pattern, history: false } => {
            let matcher = patterns::compile(&pattern)?;
            let judge =
                &mut |_: &[u8], name: &[u8], _| if matcher.is_match(name) { Verdict::Take } else { Verdict::Pass };
            files.names().find(caller, &path, judge, &mut |path| offer(path, false))?
        }
        SearchQuery::Where { words, .. } if words.len() > MAX_WORDS => {
            return Err(Failure::new(format!("it takes at most {MAX_WORDS} words"), "give fewer"));
        }
        SearchQuery::Where { path, words } => {
            let word = |word| annal_matcher::Query {
                patterns: patterns::in_each_form(vec![word]),
                syntax: annal_matcher::Syntax::Literal,
                ignores_case: true,
                ..Default::default()
            };
            let words = words.into_iter().map(|one| patterns::compile(&word(one))).collect::<Result<Vec<Matcher>>>()?;
            let judge = &mut |above: &[u8], name: &[u8], kind| {
                let has_all =
                    kind == Kind::Folder && words.iter().all(|word| word.is_match(name) || word.is_match(above));
                if has_all { Verdict::TakeAlone } else { Verdict::Pass }
            };
            files.names().find(caller, &path, judge, &mut |path| offer(path, false))?
        }
    }
    replies(Reply::Found(found));
    Ok(())
}

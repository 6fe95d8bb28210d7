//! The page's searches. What is typed is plain text, in any case and with any accents, and a result links to a name and
//! not to a moment.

use annal_api::commands::{Find, Found, Grep, GrepOrder, GrepReply, Line};
use annal_api::patterns;
use annal_fs::Errno;
use annal_matcher::{Matcher, Syntax};
use annal_volume::Note;
use annal_web::{Parameters, encode_path};
use serde_json::{Value, json};
use unicode_normalization::UnicodeNormalization;

use super::{Entrance, Lines, Result, left_out, millis};

const MAX_NAMES: usize = 200;
const MAX_FILES: usize = 200;
/// More than this is taken to have been pasted, and is looked for as it is.
const MAX_LOOSE_LETTERS: usize = 32;
const LINES_PER_TEXT: u64 = 3;
/// Of a long line, on each side of its first match.
const CONTEXT_BYTES: usize = 160;

/// A pattern for a letter with any accent, or for another sign as it is.
fn loosely(sign: char) -> String {
    let base = |letter: char| letter.nfd().flat_map(char::to_lowercase).next();
    match base(sign).filter(char::is_ascii_alphabetic) {
        Some(plain) => {
            let latin = ('\u{c0}'..='\u{24f}').chain('\u{1e00}'..='\u{1eff}');
            let accented =
                latin.filter(|other| other.is_lowercase() && base(*other) == Some(plain));
            format!("[{plain}{}]", accented.collect::<String>())
        }
        None if sign.is_ascii_punctuation() => format!("\\{sign}"),
        None => sign.into(),
    }
}

/// The pattern, and whether to search the past too.
fn wanted(parameters: &Parameters) -> Result<(annal_matcher::Query, bool)> {
    let words = parameters.text("words").unwrap_or_default();
    let mut pattern = annal_matcher::Query {
        patterns: patterns::in_each_form(vec![words.clone().into()]),
        syntax: Syntax::Literal,
        ignores_case: true,
        errors: parameters.number("typos")?,
        ..Default::default()
    };
    if words.chars().count() <= MAX_LOOSE_LETTERS {
        let mut forms: Vec<Vec<String>> = vec![words.nfc().map(loosely).collect()];
        if !words.is_ascii() {
            forms.push(words.nfd().map(loosely).collect());
        }
        // Two letters in the wrong order are one typo to a person, and two to the matcher.
        for at in (1..forms[0].len()).filter(|_| pattern.errors == 1) {
            let mut swapped = forms[0].clone();
            swapped.swap(at - 1, at);
            forms.push(swapped);
        }
        pattern.patterns = forms.iter().map(|form| form.concat().into()).collect();
        pattern.syntax = Syntax::Full;
    }
    Ok((pattern, parameters.number::<u8>("history")? > 0))
}

/// A path of the past without its moments, and whether nothing has that name now.
fn name_of(entrance: &Entrance, path: &[u8], has_moments: bool) -> Value {
    let names: Vec<&[u8]> = annal_gate::names(path).collect();
    let plain = |(at, name): (usize, &&'_ [u8])| {
        let end = name
            .windows(2)
            .rposition(|pair| pair == b"@@")
            .filter(|_| has_moments);
        let is_moment = |end: &usize| {
            &name[end + 2..] == b"all" || &name[..*end] == b"." || at == names.len() - 1
        };
        Some(&name[..end.filter(is_moment).unwrap_or(name.len())])
            .filter(|own| *own != b".")
            .map(|own| [b"/", own].concat())
    };
    let path = names
        .iter()
        .enumerate()
        .filter_map(plain)
        .collect::<Vec<_>>()
        .concat();
    let is_gone =
        has_moments && matches!(entrance.tree.walk(&path), Err(Errno::NOENT | Errno::NOTDIR));
    json!({ "path": encode_path(&path), "is_gone": is_gone })
}

/// Passes on so many lines, and then says that there were more.
fn limited(lines: Lines<'_>, mut left: usize) -> impl FnMut(Value) -> bool {
    move |line| match left.checked_sub(1) {
        Some(fewer) => {
            left = fewer;
            lines(line)
        }
        None => {
            lines(json!({ "is_cut": true }));
            false
        }
    }
}

pub fn find(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let (pattern, history) = wanted(parameters)?;
    let mut offer = limited(lines, MAX_NAMES);
    entrance.ask(
        Find {
            path: Vec::new(),
            pattern,
            history,
        },
        |Found(found)| {
            found
                .into_iter()
                .all(|(path, is_gone)| offer(name_of(entrance, &path, is_gone)))
        },
    )
}

/// In parts, of which every second matches.
fn excerpt(matcher: &Matcher, line: &Line) -> Value {
    let text = matcher.text_of(&line.bytes);
    let spans = matcher.spans(text);
    let first = spans.first().cloned().unwrap_or_default();
    let start = first.start.saturating_sub(CONTEXT_BYTES);
    let end = text.len().min(first.end + CONTEXT_BYTES);
    let inner = spans
        .iter()
        .filter(|span| span.end <= end)
        .flat_map(|span| [span.start, span.end]);
    let cuts: Vec<usize> = [start].into_iter().chain(inner).chain([end]).collect();
    let parts: Vec<_> = cuts
        .windows(2)
        .map(|cut| String::from_utf8_lossy(&text[cut[0]..cut[1]]))
        .collect();
    json!({ "number": line.number, "parts": parts })
}

/// A line for each file, by its newest version that matches.
pub fn grep(entrance: &Entrance, parameters: &Parameters, lines: Lines) -> Result<()> {
    let (pattern, history) = wanted(parameters)?;
    let mut offer = limited(lines, MAX_FILES);
    // A file's versions come together, oldest first.
    let mut newest: Option<Value> = None;
    let mut excerpts = Vec::new();
    let matcher = patterns::compile(&pattern)?;
    let history = history.then(Default::default);
    let (include, exclude) = Default::default();
    let order = GrepOrder {
        pattern,
        history,
        include,
        exclude,
        inverts: false,
        before: 0,
        after: 0,
        is_text: false,
        reads_documents: true,
        most: LINES_PER_TEXT,
    };
    entrance.ask(
        Grep {
            path: Vec::new(),
            order,
        },
        |reply| {
            let (of, lines, is_last) = match reply {
                GrepReply::Lines { of, lines, is_last } => (of, lines, is_last),
                GrepReply::Unreadable { path, reason } => {
                    return offer(
                        json!({ "left_out": left_out(&Note::Unreadable { path, reason }) }),
                    );
                }
                GrepReply::Pause => return true,
            };
            excerpts.extend(
                lines
                    .iter()
                    .filter(|line| line.is_selected && !line.is_binary)
                    .map(|line| excerpt(&matcher, line)),
            );
            if !is_last || excerpts.is_empty() {
                return true;
            }
            let mut text = name_of(entrance, &of.path, of.version.is_some());
            text["version"] = json!(of.version.map(|(number, _)| number));
            text["time"] = json!(of.version.map(|(_, time)| millis(time)));
            text["lines"] = std::mem::take(&mut excerpts).into();
            let before = newest.take_if(|before| before["path"] != text["path"]);
            let older = newest.as_ref().and_then(|own| own["older"].as_u64());
            text["older"] = older.map_or(0, |older| older + 1).into();
            let is_wanted = before.is_none_or(&mut offer);
            newest = is_wanted.then_some(text);
            is_wanted
        },
    )?;
    if let Some(last) = newest {
        offer(last);
    }
    Ok(())
}

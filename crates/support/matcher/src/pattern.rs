//! From what was typed to trees. Our own signs are rewritten as a regular expression, which a
//! library then parses.

use std::sync::Arc;

use regex_automata::meta::Regex;
use regex_syntax::hir::{self, Hir, HirKind, Look};

use crate::text::{self, INVALID, Symbol};
use crate::{Delimiter, Extent, Query, Syntax};

/// In one term, with its repetitions written out.
const MAX_POSITIONS: usize = 4000;
const MAX_TOTAL_POSITIONS: usize = 500_000;
const MAX_TERMS: usize = 50_000;
const MAX_PATTERN_BYTES: usize = 64 << 10;
/// A class like `\w` has hundreds of ranges.
const MAX_TOTAL_RANGES: usize = 2_000_000;
/// A wide one takes milliseconds.
const MAX_FOLDED_CLASSES: usize = 500;
const MAX_DELIMITER_BYTES: usize = 1024;
const MAX_NESTING: u32 = 64;
const EXACT_GROUP: &str = "__exact";

/// Ranges of characters, in order, each with its last.
pub(crate) type Class = Arc<[(Symbol, Symbol)]>;

#[derive(Clone, Debug)]
pub(crate) enum Node {
    Class(Class),
    Look(Look),
    Sequence(Vec<Node>),
    Either(Vec<Node>),
    Optional(Box<Node>),
    /// Once or more.
    Repeated(Box<Node>),
    /// With no errors. None is inside another.
    Exact(Box<Node>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}{}", .position.map_or(String::new(), |position| format!(", at character {position}")))]
pub struct PatternError {
    pub cause: String,
    /// Counted from 1.
    pub position: Option<usize>,
    /// Which of the patterns it is about.
    pub pattern: Option<usize>,
}

impl PatternError {
    pub(crate) fn whole(cause: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            position: None,
            pattern: None,
        }
    }

    fn at(index: usize, cause: impl Into<String>) -> Self {
        Self {
            position: Some(index + 1),
            ..Self::whole(cause)
        }
    }
}

type Result<T> = std::result::Result<T, PatternError>;

/// A term as a regular expression.
#[derive(Default)]
struct Draft {
    regex: String,
    /// For each of its bytes, the character of the pattern that it came from.
    origins: Vec<usize>,
}

impl Draft {
    fn push(&mut self, origin: usize, text: &str) {
        self.regex.push_str(text);
        self.origins.resize(self.regex.len(), origin);
    }

    fn push_symbol(&mut self, origin: usize, symbol: Symbol, is_literal: bool) {
        match char::from_u32(symbol).map(String::from) {
            Some(text) if is_literal => self.push(origin, &regex_syntax::escape(&text)),
            Some(text) => self.push(origin, &text),
            None => self.push(origin, &format!(r"(?-u:\x{:02x})", symbol - INVALID)),
        }
    }
}

fn sign(symbols: &[Symbol], at: usize) -> Option<char> {
    char::from_u32(*symbols.get(at)?)
}

/// Where the class that opens at `start` closes.
fn class_end(symbols: &[Symbol], start: usize, negation: &str, nests: bool) -> Result<usize> {
    let mut at = start;
    let mut depth = 0;
    while at < symbols.len() {
        match sign(symbols, at) {
            Some('\\') => at += 1,
            Some('[') if depth == 0 || nests || sign(symbols, at + 1) == Some(':') => {
                depth += 1;
                at +=
                    usize::from(sign(symbols, at + 1).is_some_and(|next| negation.contains(next)));
                at += usize::from(sign(symbols, at + 1) == Some(']'));
            }
            None => {
                return Err(PatternError::at(
                    at,
                    r"a byte that is not UTF-8 needs a class like (?-u:[\xe9])",
                ));
            }
            Some(']') if depth == 1 => return Ok(at),
            Some(']') => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    Err(PatternError::at(start, "[ has no ]"))
}

/// Splits a pattern at `,`, and each part at `;`.
fn draft_full(symbols: &[Symbol]) -> Result<Vec<Vec<Draft>>> {
    let mut choices = Vec::new();
    let mut terms = Vec::new();
    let mut draft = Draft::default();
    let mut open = Vec::new();
    let mut verbatim_until = 0;
    let empty_side = |at| PatternError::at(at, "; and , need a pattern on each side");
    for (at, symbol) in symbols.iter().enumerate() {
        let is_escaped = at < verbatim_until;
        match sign(symbols, at).filter(|_| !is_escaped) {
            Some('\\') => {
                verbatim_until = at + 2;
                if !matches!(sign(symbols, at + 1), Some('<' | '>')) {
                    draft.push(at, "\\");
                }
            }
            Some('#') => draft.push(at, "(?s:.*)"),
            Some('<') => {
                open.push((at, '<'));
                draft.push(at, &format!("(?<{EXACT_GROUP}{at}>"));
            }
            Some('>') if open.pop_if(|(_, opener)| *opener == '<').is_some() => draft.push(at, ")"),
            Some(')') if open.last().is_some_and(|(_, opener)| *opener == '<') => break,
            Some(joint @ (';' | ',')) if open.is_empty() => {
                terms.push(
                    Some(std::mem::take(&mut draft))
                        .filter(|draft| !draft.regex.is_empty())
                        .ok_or(empty_side(at))?,
                );
                if joint == ',' {
                    choices.push(std::mem::take(&mut terms));
                }
            }
            other => {
                match other {
                    Some('[') => verbatim_until = class_end(symbols, at, "^", true)? + 1,
                    Some(opener @ ('(' | '{')) => open.push((at, opener)),
                    Some(')') => _ = open.pop_if(|(_, opener)| *opener == '('),
                    Some('}') => _ = open.pop_if(|(_, opener)| *opener == '{'),
                    _ => {}
                }
                draft.push_symbol(at, *symbol, false);
            }
        }
    }
    if let Some((at, _)) = open.iter().rfind(|(_, opener)| *opener == '<') {
        return Err(PatternError::at(*at, "< has no >"));
    } else if draft.regex.is_empty() && !symbols.is_empty() {
        return Err(empty_side(symbols.len() - 1));
    }
    terms.push(draft);
    choices.push(terms);
    Ok(choices)
}

/// Whether a `**` starts here, and is a whole part of a path.
fn is_any_depth(symbols: &[Symbol], at: usize) -> bool {
    let starts_part = at == 0 || matches!(sign(symbols, at - 1), Some('/' | '{' | ','));
    let ends_part =
        at + 2 == symbols.len() || matches!(sign(symbols, at + 2), Some('/' | '}' | ','));
    starts_part && ends_part && sign(symbols, at) == Some('*') && sign(symbols, at + 1) == Some('*')
}

/// `any` is the regular expression that `?` stands for.
fn draft_glob(symbols: &[Symbol], any: &str) -> Result<Draft> {
    let mut draft = Draft::default();
    let mut braces = 0;
    let mut at = 0;
    while let Some(symbol) = symbols.get(at) {
        match sign(symbols, at) {
            Some('*') if is_any_depth(symbols, at) && sign(symbols, at + 2) == Some('/') => {
                draft.push(at, "(?s:.*/)?");
                at += 2;
            }
            Some('*') if is_any_depth(symbols, at) => {
                draft.push(at, "(?s:.*)");
                at += 1;
            }
            Some('*') => draft.push(at, &format!("{any}*")),
            Some('?') => draft.push(at, any),
            Some('{') => {
                braces += 1;
                draft.push(at, "(?:");
            }
            Some(',') if braces > 0 => draft.push(at, "|"),
            Some('}') if braces > 0 => {
                braces -= 1;
                draft.push(at, ")");
            }
            Some('[') => {
                let start = at;
                let end = class_end(symbols, at, "!^", false)?;
                for (at, symbol) in symbols.iter().enumerate().take(end + 1).skip(start) {
                    let negates = at == start + 1 && sign(symbols, at) == Some('!');
                    draft.push_symbol(at, if negates { '^'.into() } else { *symbol }, false);
                }
                at = end;
            }
            Some('\\') if at + 1 < symbols.len() => {
                at += 1;
                draft.push_symbol(at, symbols[at], true);
            }
            _ => draft.push_symbol(at, *symbol, true),
        }
        at += 1;
    }
    Ok(draft)
}

fn describe(error: &regex_syntax::Error) -> (String, usize) {
    match error {
        regex_syntax::Error::Parse(error) => (error.kind().to_string(), error.span().start.offset),
        regex_syntax::Error::Translate(error) => {
            (error.kind().to_string(), error.span().start.offset)
        }
        other => (other.to_string(), 0),
    }
}

/// What the patterns have used of the limits.
#[derive(Default)]
struct Builder {
    terms: usize,
    positions: usize,
    total_positions: usize,
    ranges: usize,
    folded_classes: usize,
    is_in_exact: bool,
}

impl Builder {
    fn spend(&mut self, ranges: usize) -> Result<()> {
        self.positions += 1;
        self.total_positions += 1;
        self.ranges += ranges;
        if self.positions > MAX_POSITIONS {
            let cause = format!(
                "a pattern has at most {MAX_POSITIONS} characters, with its repetitions written out"
            );
            Err(PatternError::whole(cause))
        } else if self.total_positions > MAX_TOTAL_POSITIONS || self.ranges > MAX_TOTAL_RANGES {
            Err(PatternError::whole(format!(
                "the patterns have at most {MAX_TOTAL_POSITIONS} characters together, and fewer \
                 with large classes"
            )))
        } else {
            Ok(())
        }
    }

    fn class(&mut self, ranges: impl IntoIterator<Item = (Symbol, Symbol)>) -> Result<Node> {
        let class: Class = ranges.into_iter().collect();
        self.spend(class.len()).map(|()| Node::Class(class))
    }

    fn node(&mut self, hir: &Hir) -> Result<Node> {
        let mut all = |parts: &[Hir]| {
            parts
                .iter()
                .map(|part| self.node(part))
                .collect::<Result<Vec<_>>>()
        };
        Ok(match hir.kind() {
            HirKind::Concat(parts) => Node::Sequence(all(parts)?),
            HirKind::Alternation(parts) => Node::Either(all(parts)?),
            HirKind::Empty => self.spend(0).map(|()| Node::Sequence(Vec::new()))?,
            HirKind::Look(look) => self.spend(0).map(|()| Node::Look(*look))?,
            HirKind::Literal(literal) => {
                let classes =
                    text::symbols(&literal.0).map(|symbol| self.class([(symbol, symbol)]));
                Node::Sequence(classes.collect::<Result<_>>()?)
            }
            // One that is open at the top, like `.` or `[^a]`, also has the bytes that are no
            // characters.
            HirKind::Class(hir::Class::Unicode(class)) => {
                self.class(class.iter().map(|range| {
                    (
                        range.start().into(),
                        if range.end() == char::MAX {
                            INVALID + 0xff
                        } else {
                            range.end().into()
                        },
                    )
                }))?
            }
            HirKind::Class(hir::Class::Bytes(class)) => {
                let bytes = class.iter().flat_map(|range| range.start()..=range.end());
                self.class(
                    bytes
                        .flat_map(|byte| text::first(&[byte]))
                        .map(|(symbol, _)| (symbol, symbol)),
                )?
            }
            HirKind::Capture(group)
                if !self.is_in_exact
                    && group
                        .name
                        .as_ref()
                        .is_some_and(|name| name.starts_with(EXACT_GROUP)) =>
            {
                self.is_in_exact = true;
                let inner = self.spend(0).and_then(|()| self.node(&group.sub))?;
                self.is_in_exact = false;
                Node::Exact(inner.into())
            }
            HirKind::Capture(group) => self.node(&group.sub)?,
            HirKind::Repetition(hir::Repetition { min, max, sub, .. }) => {
                let copies = max.unwrap_or(*min).max(1);
                let copy = |number| {
                    let node = self.node(sub)?;
                    let node = if max.is_none() && number == copies {
                        Node::Repeated(node.into())
                    } else {
                        node
                    };
                    Ok(if number > *min {
                        Node::Optional(node.into())
                    } else {
                        node
                    })
                };
                Node::Sequence((1..=copies).map(copy).collect::<Result<_>>()?)
            }
        })
    }

    fn term(&mut self, query: &Query, draft: &Draft) -> Result<Node> {
        self.positions = 0;
        self.terms += 1;
        if self.terms > MAX_TERMS {
            return Err(PatternError::whole(format!(
                "there are at most {MAX_TERMS} patterns"
            )));
        }
        if query.syntax != Syntax::Literal && (query.ignores_case || draft.regex.contains("(?i")) {
            self.folded_classes += ["[", r"\p", r"\P"]
                .map(|start| draft.regex.matches(start).count())
                .iter()
                .sum::<usize>();
        }
        if self.folded_classes > MAX_FOLDED_CLASSES {
            return Err(PatternError::whole(format!(
                "patterns that ignore case have at most {MAX_FOLDED_CLASSES} classes"
            )));
        }
        let mut parser = regex_syntax::ParserBuilder::new();
        parser
            .utf8(false)
            .multi_line(true)
            .case_insensitive(query.ignores_case)
            .nest_limit(MAX_NESTING);
        let hir = parser.build().parse(&draft.regex).map_err(|error| {
            let (cause, offset) = describe(&error);
            PatternError::at(
                draft
                    .origins
                    .get(offset)
                    .or(draft.origins.last())
                    .copied()
                    .unwrap_or(0),
                cause,
            )
        })?;
        let (node, (before, after)) = match query.extent {
            Extent::Anything => return self.node(&hir),
            Extent::Words => (
                self.node(&hir)?,
                (Look::WordStartHalfUnicode, Look::WordEndHalfUnicode),
            ),
            Extent::Record => (self.node(&hir)?, (Look::Start, Look::End)),
        };
        Ok(Node::Sequence(vec![
            Node::Look(before),
            node,
            Node::Look(after),
        ]))
    }

    fn pattern(&mut self, query: &Query, pattern: &[u8]) -> Result<Vec<Vec<Node>>> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(PatternError::whole("a pattern has at most 64 KiB"));
        }
        let symbols: Vec<Symbol> = text::symbols(pattern).collect();
        let drafts = match query.syntax {
            Syntax::Full => draft_full(&symbols)?,
            Syntax::Glob => vec![vec![draft_glob(&symbols, "(?s:.)")?]],
            Syntax::PathGlob => vec![vec![draft_glob(&symbols, "[^/]")?]],
            Syntax::Literal => {
                let mut draft = Draft::default();
                for (at, symbol) in symbols.iter().enumerate() {
                    draft.push_symbol(at, *symbol, true);
                }
                vec![vec![draft]]
            }
        };
        drafts
            .iter()
            .map(|terms| terms.iter().map(|draft| self.term(query, draft)).collect())
            .collect()
    }
}

/// The choices, each with its terms.
pub(crate) fn parse(query: &Query) -> Result<Vec<Vec<Node>>> {
    let mut builder = Builder::default();
    let mut choices = Vec::new();
    for (number, pattern) in query.patterns.iter().enumerate() {
        choices.extend(
            builder
                .pattern(query, pattern)
                .map_err(|error| PatternError {
                    pattern: Some(number),
                    ..error
                })?,
        );
    }
    Ok(choices)
}

pub(crate) fn parse_delimiter(
    Delimiter { regex, ends_record }: &Delimiter,
) -> Result<(Regex, bool)> {
    if regex.len() > MAX_DELIMITER_BYTES {
        return Err(PatternError::whole("a delimiter has at most 1 KiB"));
    }
    // This is how agrep asks for paragraphs.
    let (regex, ends_record) = if regex == "$$" {
        (r"(\r?\n){2,}", true)
    } else {
        (&regex[..], *ends_record)
    };
    let syntax = regex_automata::util::syntax::Config::new()
        .utf8(false)
        .multi_line(true)
        .crlf(true);
    let built = Regex::builder()
        .syntax(syntax.nest_limit(MAX_NESTING))
        .build(regex);
    built.map(|built| (built, ends_record)).map_err(|error| {
        match error.syntax_error().map(describe) {
            Some((cause, offset)) => PatternError::at(
                regex[..offset].chars().count(),
                format!("in the delimiter: {cause}"),
            ),
            None => PatternError::whole("the delimiter is too large"),
        }
    })
}

impl Node {
    pub fn reversed(&self) -> Self {
        match self {
            Self::Class(_) | Self::Look(_) => self.clone(),
            Self::Sequence(parts) => {
                Self::Sequence(parts.iter().rev().map(Self::reversed).collect())
            }
            Self::Either(parts) => Self::Either(parts.iter().map(Self::reversed).collect()),
            Self::Optional(inner) => Self::Optional(inner.reversed().into()),
            Self::Repeated(inner) => Self::Repeated(inner.reversed().into()),
            Self::Exact(inner) => Self::Exact(inner.reversed().into()),
        }
    }
}

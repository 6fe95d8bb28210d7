//! The conditions of a request: those of HTTP, and the `If` header, which also submits lock tokens.

use std::time::{Duration, SystemTime};

use annal_fs::{Attributes, Kind, NodeId, Time};
use annal_gate::Tree;

use super::locks::Reach;
use super::{Call, path_of};
use crate::message::{Problem, Request, Result};

/// HTTP's dates end with this year.
const LAST_SECOND: i64 = 253_402_300_799;

/// It is the same for a version however that is named. It stands for the content alone: Office sets
/// properties between fetching a file and saving it, and takes a new tag for someone else's edit.
pub fn tag_of(tree: &Tree, of: &Attributes) -> String {
    let ino = of.node.0 % (1 << NodeId::INODE_BITS);
    let version = match (of.kind == Kind::File).then(|| tree.shortcuts.content_version(of.node)) {
        Some(Some(version)) => version.to_string(),
        // Its content cannot be read, or only describes the past.
        Some(None) => format!("{ino} {} {:?} {:?}", of.size, of.modified, of.changed),
        None => format!("{ino} {} {:?}", of.size, of.modified),
    };
    format!(
        "\"{:016x}\"",
        xxhash_rust::xxh3::xxh3_64(version.as_bytes())
    )
}

pub fn date_of(time: Time) -> httpdate::HttpDate {
    (SystemTime::UNIX_EPOCH + Duration::from_secs(time.seconds.clamp(0, LAST_SECOND) as u64)).into()
}

pub fn parse_date(text: &str) -> Option<Time> {
    let since = httpdate::parse_http_date(text.trim())
        .ok()?
        .duration_since(SystemTime::UNIX_EPOCH)
        .ok()?;
    Some(Time {
        seconds: since.as_secs() as i64,
        nanos: 0,
    })
}

pub fn failed() -> Problem {
    Problem::new(
        412,
        "a condition of the request does not hold",
        "it may have changed meanwhile; fetch it again",
    )
}

/// Returns false if the client has what is there.
pub fn is_news(tree: &Tree, request: &Request, found: Option<&Attributes>) -> Result<bool> {
    let has = |tags: &str, weak: &str| {
        found.is_some_and(|found| {
            tags == "*"
                || tags
                    .split(',')
                    .any(|tag| tag.trim().trim_start_matches(weak) == tag_of(tree, found))
        })
    };
    let is_newer = |header| {
        request
            .header(header)
            .and_then(parse_date)
            .zip(found)
            .map(|(then, found)| found.modified.seconds > then.seconds)
    };
    if !request
        .header("if-match")
        .map_or(is_newer("if-unmodified-since") != Some(true), |tags| {
            has(tags, "")
        })
    {
        return Err(failed());
    }
    // A restored file has an older time, so only a date that is exactly its own shows that the
    // client has it.
    let has_date = || {
        request
            .header("if-modified-since")
            .and_then(parse_date)
            .zip(found)
            .is_some_and(|(then, found)| found.modified.seconds == then.seconds)
    };
    Ok(!request.header("if-none-match").map_or_else(
        || matches!(request.method(), "GET" | "HEAD") && has_date(),
        |tags| has(tags, "W/"),
    ))
}

#[derive(Debug, PartialEq)]
enum Test<'a> {
    Token(&'a str),
    Tag(&'a str),
}

/// Tests that must all come out as said, and the URL that they are about if it is not the
/// request's.
type List<'a> = (Option<&'a str>, Vec<(Test<'a>, bool)>);

fn parse(mut text: &str) -> Option<Vec<List<'_>>> {
    let mut lists = Vec::new();
    let mut url = None;
    let mut open = None::<Vec<_>>;
    let mut expected = true;
    while let Some(sign) = text.trim_start().chars().next() {
        let rest = text.trim_start().get(1..)?;
        text = match (sign, &mut open) {
            ('<', None) => rest.split_once('>').inspect(|(own, _)| url = Some(*own))?.1,
            ('(', None) => {
                open = Some(Vec::new());
                rest
            }
            ('N' | 'n', Some(_)) if rest.get(..2)?.eq_ignore_ascii_case("ot") => {
                expected = !expected;
                &rest[2..]
            }
            ('<' | '[', Some(tests)) => {
                let (inside, rest) = rest.split_once(if sign == '<' { '>' } else { ']' })?;
                let test = if sign == '<' {
                    Test::Token(inside)
                } else {
                    Test::Tag(inside.trim())
                };
                tests.push((test, std::mem::replace(&mut expected, true)));
                rest
            }
            (')', Some(tests)) if !tests.is_empty() => {
                lists.push((url, open.take()?));
                rest
            }
            _ => return None,
        };
    }
    Some(lists).filter(|lists| open.is_none() && (1..=64).contains(&lists.len()))
}

impl Call<'_, '_> {
    /// Returns the lock tokens that the request submits.
    pub(super) fn require_conditions(&self, found: Option<&Attributes>) -> Result<Vec<String>> {
        if !is_news(&self.tree, self.request, found)? {
            return Err(failed());
        }
        let Some(header) = self.request.header("if") else {
            return Ok(Vec::new());
        };
        let lists =
            parse(header).ok_or_else(|| Problem::malformed("the If header does not parse"))?;
        let holds = |(url, tests): &List| {
            let Ok(path) = url.map_or(Ok(self.path.clone()), |url| path_of(self.door, url)) else {
                return false;
            };
            tests.iter().all(|(test, expected)| {
                *expected
                    == match test {
                        Test::Token(token) => self
                            .shared
                            .locks
                            .lock()
                            .on(&self.place(&path), Reach::Name)
                            .any(|lock| lock.token == *token),
                        Test::Tag(tag) => self
                            .tree
                            .walk(&path)
                            .is_ok_and(|found| tag_of(&self.tree, &found.attributes) == *tag),
                    }
            })
        };
        let token = |(test, _): &(Test, bool)| {
            if let Test::Token(token) = test {
                Some((*token).to_owned())
            } else {
                None
            }
        };
        let tokens = lists
            .iter()
            .flat_map(|(_, tests)| tests)
            .filter_map(token)
            .collect();
        if lists.iter().any(holds) {
            Ok(tokens)
        } else {
            Err(failed())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_if_header() {
        let header = r#"<http://h/a> (<urn:1> ["e"]) (Not <DAV:no-lock>)"#;
        let first = vec![(Test::Token("urn:1"), true), (Test::Tag("\"e\""), true)];
        let url = Some("http://h/a");
        assert_eq!(
            parse(header),
            Some(vec![
                (url, first),
                (url, vec![(Test::Token("DAV:no-lock"), false)])
            ])
        );
        for broken in [
            "", "()", "(<a>", "<a>", "((<a>))", "(No <a>)", "(é)", "(<a>) ]", "(Né",
        ] {
            assert_eq!(parse(broken), None, "{broken}");
        }
    }
}

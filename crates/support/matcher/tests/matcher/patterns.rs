//! The pattern language.

use annal_matcher::{Extent, Matcher, Query, Search, Syntax};

use crate::{for_seeds, grep, query};

fn found(query: &Query, record: &str) -> Vec<String> {
    Matcher::new(query)
        .unwrap()
        .spans(record.as_bytes())
        .into_iter()
        .map(|span| record[span].into())
        .collect()
}

#[test]
fn spans_are_the_best_parts() {
    for (pattern, errors, record, expected) in [
        (
            "lantern",
            2,
            "a lantern, a lantren and a xantern",
            &["lantern", "lantren", "xantern"][..],
        ),
        ("lantern", 3, "lanternlantern", &["lantern", "lantern"]),
        ("abcd|bc", 0, "abcd bc", &["abcd", "bc"]),
        ("ab(cd)?", 0, "abcd abc", &["abcd", "ab"]),
        ("b;a", 0, "a b", &["a", "b"]),
        (r"\<a\>\#\;\,", 0, "<a>#;,", &["<a>#;,"]),
        ("a->b[,;#<]c{1,2}(d,e)", 0, "a->b#ccd,e", &["a->b#ccd,e"]),
        ("[]>]+[[:digit:],]+", 0, "]>1,2", &["]>1,2"]),
        ("ab,bb", 0, "abbb", &["ab", "bb"]),
        (
            &format!("{}a{}", "<".repeat(50), ">".repeat(50)),
            3,
            "bab",
            &["a"],
        ),
        ("x*", 0, "abc", &[]),
    ] {
        assert_eq!(
            found(&query(pattern, errors), record),
            expected,
            "{pattern}"
        );
    }
}

#[test]
fn globs_and_literals() {
    let glob = Query {
        syntax: Syntax::Glob,
        extent: Extent::Record,
        ..query(r"*.{rs,t?ml}[!a-c]\*", 0)
    };
    assert_eq!(
        ["a.rsx*", ".tomld*", "a.rsb*", "arsx*", "a.rsxy"].map(|name| found(&glob, name).len()),
        [1, 1, 0, 0, 0]
    );
    assert_eq!(
        found(
            &Query {
                syntax: Syntax::Literal,
                ..query("<(#;,[\\", 0)
            },
            "a<(#;,[\\b"
        ),
        ["<(#;,[\\"]
    );
}

#[test]
fn a_refusal_gives_the_place() {
    for (pattern, expected) in [
        ("é#(ab", "unclosed group, at character 3"),
        ("a;b<c", "< has no >, at character 4"),
        ("(a<b)c>", "< has no >, at character 3"),
        ("a,[b", "[ has no ], at character 3"),
        ("return;", "on each side, at character 7"),
        ("a,,b", "on each side, at character 3"),
        ("<a>;*b", "missing expression, at character 5"),
        ("((a{99}){99}){99}", "at most 4000 characters"),
        (&"(".repeat(30_000), "unclosed group"),
        (
            &format!("{}a{}", "(".repeat(9000), ")".repeat(9000)),
            "nested",
        ),
        ("(.?){3000}q", "too many optional parts"),
        (
            &format!("(?i){}", r"[\s\S]".repeat(501)),
            "at most 500 classes",
        ),
        (&"a".repeat(70_000), "64 KiB"),
    ] {
        let refusal = Matcher::new(&query(pattern, 1)).err().unwrap().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn any_bytes_give_a_matcher_or_a_refusal() {
    let signs: Vec<&[u8]> =
        br"a b \ [ ] ^ $ ( ) { } < > # ; , | * + ? . - 1 9 ! : \b \w \pL (?i) (?x) (?-u) (?< \xff {2,} [:alpha:]"
            .split(|byte| *byte == b' ')
            .chain([&b"\xff"[..], b"\xc3", "é".as_bytes(), b" ", b"\n", b"\0"])
            .collect();
    for_seeds(15_000, |rng| {
        let soup = |rng: &mut fastrand::Rng| {
            (0..rng.usize(..9))
                .flat_map(|_| rng.choice(&signs).unwrap().to_vec())
                .collect::<Vec<u8>>()
        };
        let pattern = soup(rng);
        let record = soup(rng);
        let syntax = rng
            .choice([Syntax::Full, Syntax::Full, Syntax::Glob, Syntax::Literal])
            .unwrap();
        match Matcher::new(&Query {
            patterns: vec![pattern.clone()],
            syntax,
            ..query("", rng.u8(..3))
        }) {
            Err(refusal) => assert!(
                syntax != Syntax::Literal && refusal.position.is_none_or(|at| at <= pattern.len())
            ),
            Ok(matcher) => {
                assert!(syntax != Syntax::Literal || matcher.errors_in(&pattern) == Some(0));
                assert!(matcher.is_match(&record) || matcher.spans(&record).is_empty());
                let line: Vec<u8> = record
                    .iter()
                    .copied()
                    .filter(|byte| *byte >= b' ')
                    .chain(*b"\n")
                    .collect();
                let lines = grep(
                    Search {
                        threads: 1,
                        ..Search::new(&matcher)
                    },
                    &line,
                    None,
                );
                assert_eq!(
                    lines.len(),
                    usize::from(matcher.is_match(&line[..line.len() - 1])),
                    "{pattern:?} in {line:?}"
                );
            }
        }
    });
}

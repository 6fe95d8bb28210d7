//! Blocks, encodings, context, digests and threads.

use annal_matcher::{Delimiter, Event, Flow, Matcher, Query, Search, Source, Stop};

use crate::{for_seeds, grep, query};

#[test]
fn context_is_the_same_however_the_text_is_read_or_digested() {
    let matcher = Matcher::new(&query("abba", 0)).unwrap();
    let not_empty = Matcher::new(&query("^a*b*a?$", 0)).unwrap();
    for_seeds(1000, |rng| {
        let inverts = rng.u8(..4) == 0;
        let matcher = if inverts { &not_empty } else { &matcher };
        let search = Search {
            inverts,
            before: rng.usize(..3),
            after: rng.usize(..3),
            threads: 1,
            ..Search::new(matcher)
        };
        let text: String = (0..rng.usize(..400))
            .map(|_| rng.choice(['a', 'a', 'b', 'b', '\n']).unwrap())
            .collect();
        let lines: Vec<_> = text
            .lines()
            .map(|line| (line, matcher.is_match(line.as_bytes()) != inverts))
            .collect();
        let mut expected = Vec::new();
        let mut last = None;
        for (at, (line, is_selected)) in lines.iter().enumerate() {
            if lines[at.saturating_sub(search.after)..lines.len().min(at + search.before + 1)]
                .iter()
                .any(|line| line.1)
            {
                let is_apart = last.replace(at).is_some_and(|last| last + 1 < at)
                    && search.before + search.after > 0;
                if is_apart {
                    expected.push("--".into());
                }
                expected.push(format!(
                    "{}{}{line}",
                    at + 1,
                    if *is_selected { ':' } else { '-' }
                ));
            }
        }
        assert_eq!(
            grep(search, text.as_bytes(), Some(rng.usize(1..60))),
            expected
        );
        let mut digested = Vec::new();
        assert!(search.can_digest(text.as_bytes()));
        for part in text.as_bytes().chunks(rng.usize(1..200)) {
            search.digest(part.to_vec()).write_to(&mut digested);
        }
        assert_eq!(grep(search, &digested, None), expected);
    });
}

#[test]
fn a_file_that_is_read_in_parts_gives_each_line_once() {
    let matcher = Matcher::new(&query("", 0)).unwrap();
    for_seeds(40, |rng| {
        let block = 256 << 10;
        let length = |rng: &mut fastrand::Rng| {
            rng.choice([
                0,
                0,
                1,
                block - 2,
                block - 1,
                block,
                block / 2 - 1,
                2 * block,
            ])
            .unwrap()
        };
        let text = (0..12)
            .map(|_| "x".repeat(length(rng)))
            .collect::<Vec<_>>()
            .join("\n");
        let expected: Vec<_> = (1..)
            .zip(text.lines())
            .map(|(number, line)| format!("{number}:{line}"))
            .collect();
        assert!(grep(Search::new(&matcher), text.as_bytes(), None) == expected);
    });
}

#[test]
fn a_digest_is_small() {
    let matcher = Matcher::new(&query("needle", 1)).unwrap();
    assert!(
        Search::new(&matcher)
            .digest(
                [
                    "hay\n".repeat(9000),
                    "noedle\n".into(),
                    "hay\n".repeat(9000)
                ]
                .concat()
                .into()
            )
            .weight()
            < 200
    );
}

#[test]
fn encodings_and_records() {
    let utf16 = |to: fn(u16) -> [u8; 2]| {
        "\u{feff}one\r\ncafé\r\n"
            .encode_utf16()
            .flat_map(to)
            .collect::<Vec<u8>>()
    };
    let records = |regex: &str, ends_record| Query {
        delimiter: Some(Delimiter {
            regex: regex.into(),
            ends_record,
        }),
        ..query("a;^b", 0)
    };
    for (query, text, expected) in [
        (query("^café$", 0), utf16(u16::to_le_bytes), &["2:café"][..]),
        (query("^café$", 0), utf16(u16::to_be_bytes), &["2:café"]),
        (query("^café$", 0), "\u{feff}café".into(), &["1:café"]),
        (
            query("^caf.$", 0),
            b"caf\xe9\ncaf\xe9\xe9\n".into(),
            &["1:caf\u{fffd}"],
        ),
        (query("^b$", 0), b"a\0b\n".into(), &["2!b"]),
        (query("", 0), b"".into(), &[]),
        (
            records("^From ", false),
            b"a\nFrom \nb From \na\nFrom a\n".into(),
            &["2:From \nb From \na"],
        ),
        (
            records("$$", false),
            b"a\n\n\nb\r\na\r\n\r\nb".into(),
            &["4:b\r\na"],
        ),
        (query("\r", 0), b"a\nb\r\n".into(), &["2:b\r"]),
        (records(";", true), b"ba;a;b;ba".into(), &["1:ba;", "1:ba"]),
    ] {
        for pieces in [None, Some(1), Some(5)] {
            assert_eq!(
                grep(Search::new(&Matcher::new(&query).unwrap()), &text, pieces),
                expected,
                "{query:?}"
            );
        }
    }
}

#[test]
fn a_long_line_is_searched_up_to_the_limit() {
    let matcher = Matcher::new(&query("lantern", 1)).unwrap();
    let line = "x".repeat(3 << 20) + "lantrn";
    assert!(grep(Search::new(&matcher), line.as_bytes(), None) == [format!("1:{line}")]);
    let refusal = grep(
        Search {
            max_record_bytes: 1 << 20,
            ..Search::new(&matcher)
        },
        line.as_bytes(),
        None,
    );
    assert_eq!(refusal, ["it has a line or record of more than 1 MiB"]);
}

#[test]
fn threads_keep_the_order_through_failures_and_stops() {
    let matcher = Matcher::new(&query("000$", 0)).unwrap();
    let texts = [0, 2500, 400_000].map(|lines| {
        (1..=lines)
            .map(|line| format!("{line}\n"))
            .collect::<String>()
    });
    for_seeds(20, |rng| {
        let inputs: Vec<(usize, usize, u64)> = (0..40)
            .map(|input| (input, rng.usize(..4), rng.u64(1..800) * 1000))
            .collect();
        let last = rng.usize(..60);
        let mut events = Vec::new();
        let mut expected = Vec::new();
        for (input, text, enough) in inputs.iter().take(last + 1) {
            let lines = texts
                .get(*text)
                .map_or(0, |text| text.lines().count() as u64);
            expected.extend(
                (1000..=lines.min(*enough))
                    .step_by(1000)
                    .map(|line| (*input, Ok(line))),
            );
            expected.push((*input, Err(*text == texts.len())));
        }
        let open = |(_, text, _): &(_, usize, _)| {
            Ok(Source::Reader(Box::new(
                texts
                    .get(*text)
                    .ok_or(std::io::ErrorKind::NotFound)?
                    .as_bytes(),
            )))
        };
        let search = Search {
            counts_lines: true,
            threads: rng.usize(1..6),
            ..Search::new(&matcher)
        };
        search.run(inputs.iter().copied(), open, |(input, _, enough), event| {
            let (event, stop) = match event {
                Event::Record(record) => (
                    Ok(record.line),
                    (record.line == *enough).then_some(Stop::Source),
                ),
                Event::Pause => return Flow::Continue(()),
                Event::End(result) => (Err(result.is_err()), (*input == last).then_some(Stop::All)),
            };
            events.push((*input, event));
            stop.map_or(Flow::Continue(()), Flow::Break)
        });
        assert!(events == expected);
    });
}

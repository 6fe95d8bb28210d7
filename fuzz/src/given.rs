//! What commands are given: tars, requests, patterns and the words for times and sizes.

use std::io::Cursor;

use annal_archive::TarSource;
use annal_fs::MemberSource;
use annal_matcher::{Matcher, Query, Syntax};

const BLOCK_BYTES: usize = 512;

/// A fuzzer would never find a header's checksum, so each block that has a space where that ends
/// gets the right one.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut tar = input.to_vec();
    tar.resize(
        input.len().next_multiple_of(BLOCK_BYTES) + 2 * BLOCK_BYTES,
        0,
    );
    for block in tar
        .chunks_mut(BLOCK_BYTES)
        .filter(|block| block[155] == b' ')
    {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().map(|byte| u32::from(*byte)).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    tar
}

/// Returns how many members it has read.
pub fn tar(input: &[u8]) -> usize {
    let Ok(mut source) = TarSource::new(Cursor::new(with_checksums(input))) else {
        return 0;
    };
    let mut members = 0;
    while let Ok(Some(_)) = source.next() {
        members += 1;
        let _ = source.xattrs();
        let _ = source.read(&mut [0; 4096]);
    }
    members
}

/// What a daemon reads first on the control socket, and a server on a connection. Returns whether
/// the input is either.
pub fn requests(input: &[u8]) -> bool {
    let request = serde_json::from_slice::<annal_api::Request>(input);
    let command = serde_json::from_slice::<annal_api::AnyCommand>(input);
    let hello = annal_wire::decode::<annal_wire::Hello>(input);
    request.is_ok() || command.is_ok() || hello.is_some()
}

/// Returns whether the input is a moment, a span, a policy or a key.
pub fn words(input: &[u8]) -> bool {
    let now = jiff::Timestamp::from_second(1_800_000_000).unwrap();
    let moment = annal_history::parse_steps(input, &now.to_zoned_datetime(jiff::tz::TimeZone::UTC));
    let text = String::from_utf8_lossy(input);
    let span = annal_volume::parse_span(&text);
    let policy = text.parse::<annal_volume::Policy>();
    if let Ok(policy) = &policy {
        assert_eq!(policy.to_string().parse().as_ref(), Ok(policy));
    }
    let key = text.parse::<annal_wire::PublicKey>();
    moment.is_some() || span.is_some() || policy.is_ok() || key.is_ok()
}

/// A byte of options, a pattern, a newline and a record. Returns whether that matches.
pub fn patterns(input: &[u8]) -> bool {
    let Some((options, input)) = input.split_first() else {
        return false;
    };
    let mut lines = input.splitn(2, |byte| *byte == b'\n');
    let syntaxes = [
        Syntax::Full,
        Syntax::Literal,
        Syntax::Glob,
        Syntax::PathGlob,
    ];
    let query = Query {
        patterns: vec![lines.next().unwrap_or_default().to_vec()],
        syntax: syntaxes[usize::from(options & 3)],
        errors: options >> 2 & 3,
        ignores_case: options & 16 != 0,
        ..Query::default()
    };
    let record = lines.next().unwrap_or_default();
    Matcher::new(&query).is_ok_and(|matcher| {
        assert!(
            matcher
                .spans(record)
                .iter()
                .all(|span| span.end <= record.len())
        );
        matcher.is_match(record)
    })
}

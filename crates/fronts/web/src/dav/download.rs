//! `GET` and `HEAD`.

use std::ops::Range;

use annal_fs::{Errno, Kind};
use annal_gate::{Held, Tree};

use super::conditions::{date_of, is_news, tag_of};
use crate::guard;
use crate::message::{Problem, Reply, Request, Result};

const PART_BYTES: u64 = 256 << 10;

/// `None` for several ranges, or none that parses, which are answered with the whole.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", tail) => Some(size.saturating_sub(tail.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => {
            let first: u64 = first.parse().ok()?;
            let last: u64 = last.parse().ok()?;
            (first <= last).then_some(first..last.saturating_add(1).min(size))
        }
    }
}

pub fn get(tree: &Tree, request: &Request, path: &[u8], found: Held) -> Result<Reply> {
    let of = found.attributes;
    match of.kind {
        Kind::File => {}
        Kind::Folder => {
            return Ok(Reply::new(200).whole(
                "text/plain",
                "This is a folder. Open it with a WebDAV client.\n",
            ));
        }
        _ => return Err(Errno::NOENT.into()),
    }
    let file = tree.open(of.node, false)?;
    let tag = tag_of(tree, &of);
    let date = date_of(of.modified).to_string();
    let reply = |status| {
        Reply::new(status)
            .with("etag", &tag)
            .with("last-modified", &date)
            .with("accept-ranges", "bytes")
    };
    let is_same = request
        .header("if-range")
        .is_none_or(|known| known == tag || known == date);
    let (reply, range) = match request
        .header("range")
        .filter(|_| is_same)
        .and_then(|range| parse_range(range, of.size))
    {
        _ if !is_news(tree, request, Some(&of))? => return Ok(reply(304)),
        None => (reply(200), 0..of.size),
        Some(range) if range.is_empty() => {
            return Ok(reply(416).with("content-range", format!("bytes */{}", of.size)));
        }
        Some(range) => (
            reply(206).with(
                "content-range",
                format!("bytes {}-{}/{}", range.start, range.end - 1, of.size),
            ),
            range,
        ),
    };
    let name = annal_gate::names(path).next_back().unwrap_or_default();
    let own = name
        .windows(2)
        .rposition(|pair| pair == b"@@")
        .filter(|_| of.node.is_past())
        .map_or(name, |at| &name[..at]);
    let reply = reply.with("content-length", range.end - range.start);
    let kind = guard::media_type(own);
    if request.method() == "HEAD" {
        return Ok(reply.with("content-type", kind));
    }
    let end = range.end;
    let tree = tree.clone();
    let first_tag = tag.clone();
    let read = move |offset: u64| {
        let mut part = vec![0; (end - offset).min(PART_BYTES) as usize];
        let size = file.read(offset, &mut part)?;
        let now = tree.files.attributes(found.node())?;
        // An upload may keep the size and the time, and a new property is no change.
        let is_untouched = (now.size, now.changed) == (of.size, of.changed);
        if size == part.len() && (is_untouched || tag_of(&tree, &now) == first_tag) {
            Ok(part)
        } else {
            Err(Problem::new(
                409,
                "the file has changed meanwhile",
                "fetch it again, or NAME@@latest",
            ))
        }
    };
    let first = read(range.start)?;
    if first.len() as u64 == end - range.start {
        return Ok(reply.whole(kind, first));
    }
    Ok(reply.stream(kind, move |sink| {
        let mut is_wanted = sink(first);
        for offset in range.step_by(PART_BYTES as usize).skip(1) {
            if !is_wanted {
                break;
            }
            is_wanted = sink(read(offset)?);
        }
        Ok(())
    }))
}

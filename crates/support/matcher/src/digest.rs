//! A part of a text, cut down to what a search could report, so that texts that share it need not
//! each scan it.

use encoding_rs::{Encoding, UTF_8};

use crate::blocks::Block;
use crate::{Search, text};

/// Searching it in place of its part gives the same records and line numbers, wherever that part
/// stands.
pub struct Digest {
    /// The lines that matter, each run followed by a count of lines that now are empty.
    pub(crate) runs: Vec<(Vec<u8>, usize)>,
    pub(crate) selected: usize,
}

impl Digest {
    pub fn weight(&self) -> usize {
        self.runs.iter().map(|(kept, _)| kept.len() + 32).sum()
    }

    pub fn write_to(&self, out: &mut Vec<u8>) {
        for (kept, blanked) in &self.runs {
            out.extend(kept);
            out.resize(out.len() + blanked, b'\n');
        }
    }
}

impl Search<'_> {
    /// Whether digests can stand for the parts of a text that begins with these bytes.
    pub fn can_digest(&self, start: &[u8]) -> bool {
        let is_utf8 = Encoding::for_bom(start).is_none_or(|(encoding, _)| encoding == UTF_8);
        self.matcher.delimiter.is_none() && is_utf8 && self.matcher.is_match(b"") == self.inverts
    }

    pub fn digest(&self, mut part: Vec<u8>) -> Digest {
        let is_binary = self.end_lines_at_zeros(&mut part);
        let mut block = Block::default();
        block.records = 0..part.len();
        block.buffer = part;
        let scanned = Search {
            counts_lines: false,
            ..*self
        }
        .scan(block);
        let block = &scanned.block;
        let context = self.before.max(self.after);
        let part = block.text();
        // The first and the last line may be pieces of longer ones, and so may match.
        let last = memchr::memrchr(b'\n', part).map_or(0, |newline| newline + 1);
        let needed = [block.record_at(0)]
            .into_iter()
            .chain(scanned.selected.iter().cloned())
            .chain(std::iter::once(last..part.len()));
        let mut runs = Vec::new();
        let mut kept = 0..0;
        for mut lines in needed {
            for _ in (0..context).take(part.len()) {
                if lines.start <= kept.end && lines.end == part.len() {
                    break;
                }
                lines.start = if lines.start > kept.end {
                    block.record_at(lines.start - 1).start
                } else {
                    lines.start
                };
                lines.end = block.record_at(lines.end).end;
            }
            if lines.start > kept.end {
                runs.push((
                    part[kept.clone()].to_vec(),
                    text::newlines(&part[kept.end..lines.start]),
                ));
                kept.start = lines.start;
            }
            kept.end = kept.end.max(lines.end);
        }
        runs.push((part[kept].to_vec(), 0));
        if let Some(end) = runs[0]
            .0
            .iter_mut()
            .find(|byte| is_binary && **byte == b'\n')
        {
            *end = 0;
        }
        Digest {
            runs,
            selected: scanned.selected.len(),
        }
    }
}

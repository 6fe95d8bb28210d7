//! From the blocks of one source, in order, to its records with their line numbers and their
//! context.

use std::collections::VecDeque;
use std::ops::Range;

use crate::blocks::Block;
use crate::{Flow, Search, Stop, text};

pub enum Event<'a> {
    Record(Record<'a>),
    /// All that has been read of the source has been reported, and there is more.
    Pause,
    /// The last for each source, also for one that was skipped.
    End(std::io::Result<()>),
}

pub struct Record<'a> {
    /// With its line ending, if it has one.
    pub bytes: &'a [u8],
    /// The number of its first line, if [`Search::counts_lines`].
    pub line: u64,
    /// Otherwise it is context.
    pub is_selected: bool,
    /// Whether it directly follows the last record that was reported.
    pub is_adjacent: bool,
    /// Whether the source has had a zero byte so far.
    pub is_binary: bool,
}

pub(crate) struct Scanned {
    pub block: Block,
    pub selected: Vec<Range<usize>>,
    pub newlines: u64,
}

impl Search<'_> {
    pub(crate) fn scan(&self, block: Block) -> Scanned {
        let text = block.text();
        let mut selected = Vec::new();
        let mut unmatched = 0;
        let next_alarm = self.matcher.filter.on(text);
        let mut from = 0;
        let mut select = |mut range: Range<usize>| {
            while !range.is_empty() {
                selected.push(block.record_at(range.start));
                range.start = selected[selected.len() - 1].end;
            }
        };
        while let Some(alarm) = next_alarm(from).filter(|_| !self.is_abandoned()) {
            let record = block.record_at(alarm);
            from = record.end;
            if self
                .matcher
                .is_match(self.matcher.text_of(&text[record.clone()]))
            {
                select(if self.inverts {
                    std::mem::replace(&mut unmatched, record.end)..record.start
                } else {
                    record
                });
            }
        }
        select(if self.inverts {
            unmatched..text.len()
        } else {
            0..0
        });
        drop(next_alarm);
        Scanned {
            newlines: self.newlines(text),
            selected,
            block,
        }
    }

    fn newlines(&self, text: &[u8]) -> u64 {
        if self.counts_lines {
            text::newlines(text) as u64
        } else {
            0
        }
    }
}

#[derive(Default)]
pub(crate) struct Reporter {
    newlines_before_block: u64,
    selected: u64,
    owed_after: usize,
    is_adjacent: bool,
    is_binary: bool,
    /// The last records that have not been reported, with their line numbers.
    recent: VecDeque<(u64, Vec<u8>)>,
}

impl Reporter {
    pub fn report(
        &mut self,
        search: &Search,
        scanned: &Scanned,
        sink: &mut dyn FnMut(Record) -> Flow,
    ) -> Flow {
        let block = &scanned.block;
        let text = scanned.block.text();
        let mut counted = 0;
        let mut newlines = self.newlines_before_block;
        let mut at = 0;
        self.newlines_before_block += scanned.newlines;
        self.is_binary |= block.is_binary;
        let mut line_at = |at: usize| {
            newlines += search.newlines(&text[std::mem::replace(&mut counted, at)..at]);
            newlines + 1
        };
        let mut send = |is_adjacent: &mut bool, bytes: &[u8], line, is_selected| {
            let is_adjacent = std::mem::replace(is_adjacent, true);
            sink(Record {
                bytes,
                line,
                is_selected,
                is_adjacent,
                is_binary: self.is_binary,
            })
        };
        let wanted = scanned.selected.iter().take(
            (search.most - self.selected)
                .try_into()
                .unwrap_or(usize::MAX),
        );
        for selected in wanted.map(Some).chain([None]) {
            let gap_end = selected.map_or(text.len(), |selected| selected.start);
            while self.owed_after > 0 && at < gap_end {
                let record = block.record_at(at);
                self.owed_after -= 1;
                at = record.end;
                send(
                    &mut self.is_adjacent,
                    &text[record.clone()],
                    line_at(record.start),
                    false,
                )?;
            }
            let mut before = Vec::new();
            let mut start = gap_end;
            while before.len() < search.before && start > at {
                before.push(block.record_at(start - 1));
                start = before[before.len() - 1].start;
            }
            self.recent.extend(
                before
                    .into_iter()
                    .rev()
                    .map(|record| (line_at(record.start), text[record].to_vec())),
            );
            let mut bytes = 0;
            let fitting = self
                .recent
                .iter()
                .rev()
                .take(search.before)
                .take_while(|(_, record)| {
                    bytes += record.len();
                    bytes <= search.max_record_bytes
                });
            let excess = self.recent.len() - fitting.count();
            self.is_adjacent &= start == at && excess == 0;
            self.recent.drain(..excess);
            let Some(selected) = selected else { break };
            for (line, bytes) in self.recent.drain(..) {
                send(&mut self.is_adjacent, &bytes, line, false)?;
            }
            self.selected += 1;
            self.owed_after = search.after;
            at = selected.end;
            send(
                &mut self.is_adjacent,
                &text[selected.clone()],
                line_at(selected.start),
                true,
            )?;
        }
        if self.selected == search.most && self.owed_after == 0 {
            Flow::Break(Stop::Source)
        } else {
            Flow::Continue(())
        }
    }
}

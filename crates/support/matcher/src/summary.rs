//! A text that grows, cut down to what a search could report, so that each version costs only what
//! was added to it.

use crate::Search;

/// What is added is cut down once there is this much of it, or as much as there was before.
const PENDING_BYTES: usize = 1 << 10;

/// Searching it gives the records of the whole text. It needs a search that [can
/// digest](Search::can_digest) the text.
#[derive(Clone)]
pub struct Summary {
    /// One empty line stands for each run of lines that do not matter.
    text: Vec<u8>,
    /// The number that each line has in the whole text. The last line has no end yet, and may be
    /// empty.
    numbers: Vec<u64>,
    /// How much of the text has been cut down.
    digested: usize,
    /// Whether it has as many records as the search wants of one source.
    is_complete: bool,
}

impl Default for Summary {
    fn default() -> Self {
        Self {
            text: Vec::new(),
            numbers: vec![1],
            digested: 0,
            is_complete: false,
        }
    }
}

impl Summary {
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    pub fn weight(&self) -> usize {
        self.text.len() + size_of_val(&self.numbers[..])
    }

    /// From a line's number in [`Self::text`] to its number in the whole.
    pub fn line_number(&self, line: u64) -> u64 {
        self.numbers[line as usize - 1]
    }

    /// Whether nothing that is added can change what is found.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Takes the next part of the text, or its digest written out.
    pub fn append(&mut self, search: &Search, part: &[u8]) {
        if self.is_complete {
            return;
        }
        let last = self.numbers[self.numbers.len() - 1];
        self.numbers
            .extend(last + 1..=last + line_ends(search, part) as u64);
        self.text.extend(part);
        if self.text.len() - self.digested >= PENDING_BYTES.max(self.digested) {
            self.cut_down(search);
        }
    }

    fn cut_down(&mut self, search: &Search) {
        let digest = search.digest(std::mem::take(&mut self.text));
        let old_numbers = std::mem::take(&mut self.numbers);
        let mut line = 0;
        for (kept, blanked) in &digest.runs {
            let lines = line_ends(search, kept) + usize::from(*blanked > 0);
            self.numbers.extend(&old_numbers[line..line + lines]);
            line += line_ends(search, kept) + blanked;
            self.text.extend(kept);
            if *blanked > 0 {
                self.text.push(b'\n');
            }
        }
        self.numbers.push(old_numbers[line]);
        self.digested = self.text.len();
        // With these to spare, the last record that is wanted and its context are whole lines.
        self.is_complete =
            digest.selected as u64 > search.most.saturating_add(search.after as u64 + 1);
    }
}

fn line_ends(search: &Search, bytes: &[u8]) -> usize {
    memchr::memchr2_iter(b'\n', if search.is_text { b'\n' } else { 0 }, bytes).count()
}

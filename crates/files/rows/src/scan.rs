//! The rows that one branch has of its own at one moment, read while writers go on.
//!
//! A writer puts a row in the history before it takes it out of the present. So a page of the
//! present is read first, and only then the history of the same keys: a row that moves meanwhile is
//! met in one or in both. That needs no lock. Reading the two side by side would, since the row
//! could leave the present after the history had been passed.

use std::collections::VecDeque;
use std::iter::Peekable;

use annal_index::{Row, Scan};
use bytes::Bytes;

use crate::{MAIN, NOW, Result, RowKey, Seq, Tables, require_wanted, split_born};

/// After this many dead versions of one key, a seek is cheaper than stepping on.
const STEPS_BEFORE_SEEK: usize = 16;
/// Most scans are short, and a long one should not seek in the history for every few rows.
const FIRST_PAGE_ROWS: usize = 8;
const MAX_PAGE_ROWS: usize = 512;

/// Its keys all name the main branch, so that those of several layers compare.
pub(crate) struct LayerScan {
    tables: Tables,
    until: Seq,
    present: Scan,
    /// Where the next page starts, unless this is the last.
    next_page: Option<RowKey>,
    page: VecDeque<Row>,
    page_rows: usize,
    /// The history of this page's keys, and where that ends.
    history: Option<(Peekable<Scan>, RowKey)>,
    to: RowKey,
    last_seen: Option<RowKey>,
}

impl LayerScan {
    pub fn new(tables: &Tables, until: Seq, from: RowKey, to: RowKey) -> Self {
        Self {
            tables: tables.clone(),
            until,
            present: tables.present.scan(&from, &to),
            next_page: Some(from),
            page: VecDeque::new(),
            page_rows: FIRST_PAGE_ROWS,
            history: None,
            to,
            last_seen: None,
        }
    }

    fn next_of_present(&mut self) -> Result<Option<(RowKey, Bytes)>> {
        require_wanted()?;
        let Some(row) = self.present.next().transpose()? else {
            return Ok(None);
        };
        let (_, payload) = split_born(&row.value)?;
        Ok(Some((RowKey(row.key).on(MAIN), payload)))
    }

    fn next_of_past(&mut self) -> Result<Option<(RowKey, Bytes)>> {
        let mut stepped_key = None;
        let mut steps = 0;
        while let Some((key, died, value)) = self.next_version()? {
            require_wanted()?;
            let (born, payload) = split_born(&value)?;
            if born <= self.until && self.until < died && self.last_seen.as_ref() != Some(&key) {
                self.last_seen = Some(key.clone());
                return Ok(Some((key.on(MAIN), payload)));
            }
            steps = if stepped_key.as_ref() == Some(&key) {
                steps + 1
            } else {
                0
            };
            if steps == STEPS_BEFORE_SEEK
                && let Some((history, end)) = &mut self.history
            {
                let next_wanted = if died <= self.until {
                    self.until + 1
                } else {
                    NOW
                };
                *history = self
                    .tables
                    .history
                    .scan(&key.clone().number(next_wanted), end)
                    .peekable();
                steps = 0;
            }
            stepped_key = Some(key);
        }
        Ok(None)
    }

    /// The next version of any row, in the order of the keys, with when it died.
    fn next_version(&mut self) -> Result<Option<(RowKey, Seq, Bytes)>> {
        loop {
            let present = self.page.front();
            let comes_first = |old: &annal_log::Result<Row>| match (old, present) {
                (Ok(old), Some(present)) => old.key < present.key,
                _ => true,
            };
            if let Some(old) = self
                .history
                .as_mut()
                .and_then(|(history, _)| history.next_if(comes_first))
            {
                let old = old?;
                let mut key = RowKey(old.key);
                let died = key.pop_seq();
                return Ok(Some((key, died, old.value)));
            }
            if let Some(row) = self.page.pop_front() {
                return Ok(Some((RowKey(row.key), NOW, row.value)));
            }
            let Some(from) = self.next_page.take() else {
                return Ok(None);
            };
            self.turn_page(&from)?;
        }
    }

    fn turn_page(&mut self, from: &RowKey) -> Result<()> {
        for row in self.present.by_ref().take(self.page_rows) {
            self.page.push_back(row?);
        }
        // No key is a prefix of another, so this follows every version of the last key, and comes
        // before the next key.
        self.next_page = self
            .page
            .get(self.page_rows - 1)
            .map(|last| RowKey(last.key.clone()).number(NOW));
        let end = self.next_page.clone().unwrap_or_else(|| self.to.clone());
        self.history = Some((self.tables.history.scan(from, &end).peekable(), end));
        self.page_rows = (self.page_rows * 4).min(MAX_PAGE_ROWS);
        Ok(())
    }
}

impl Iterator for LayerScan {
    type Item = Result<(RowKey, Bytes)>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.until == NOW {
            self.next_of_present()
        } else {
            self.next_of_past()
        }
        .transpose()
    }
}

//! What has been found, as grep prints it or as JSON.

use std::io::{IsTerminal, Write};

use annal_api::text::printable;
use annal_matcher::{Event, Flow, Matcher, Record, Stop};
use clap::ColorChoice;
use serde_json::{Value, json};

use crate::cli::{Global, Shown};
use crate::commands::Answer;
use crate::output::{emit, timestamp, warn, with_path};

const BUFFER_BYTES: usize = 64 << 10;
/// grep's colours.
const MATCH: &str = "01;31";
const NAME: &str = "35";
const NUMBER: &str = "32";
const SIGN: &str = "36";

#[derive(Default)]
pub struct Label {
    pub path: Vec<u8>,
    /// Its number, and when it was saved.
    pub version: Option<(u64, i64)>,
}

pub struct Printer<'a> {
    shown: &'a Shown,
    matcher: &'a Matcher,
    is_json: bool,
    is_terminal: bool,
    has_colour: bool,
    has_names: bool,
    has_context: bool,
    buffer: Vec<u8>,
    /// In this file.
    selected: u64,
    has_printed: bool,
    has_matched: bool,
    has_failed: bool,
}

impl<'a> Printer<'a> {
    pub fn new(
        flags: &Global,
        shown: &'a Shown,
        matcher: &'a Matcher,
        has_several: bool,
        has_context: bool,
    ) -> Self {
        let is_terminal = std::io::stdout().is_terminal();
        let variable = |name| std::env::var_os(name).unwrap_or_default();
        let suits_colour =
            is_terminal && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb";
        Self {
            shown,
            matcher,
            is_json: flags.json,
            is_terminal,
            has_colour: shown.color == ColorChoice::Always
                || (shown.color == ColorChoice::Auto && suits_colour),
            has_names: shown.with_filename || (has_several && !shown.no_filename),
            has_context,
            buffer: Vec::new(),
            selected: 0,
            has_printed: false,
            has_matched: false,
            has_failed: false,
        }
    }

    /// A terminal gets the layout of some text, and none of its commands.
    fn text(&mut self, text: &[u8]) {
        if !self.is_terminal {
            return self.buffer.extend(text);
        }
        for part in text.split_inclusive(|byte| b"\t\n".contains(byte)) {
            let end = [&b"\r\n"[..], b"\n", b"\t"]
                .into_iter()
                .find(|end| part.ends_with(end))
                .unwrap_or_default();
            self.buffer.extend(
                printable(&part[..part.len() - end.len()])
                    .bytes()
                    .chain(end.iter().copied()),
            );
        }
    }

    fn paint(&mut self, colour: &str, text: &[u8]) {
        if self.has_colour {
            let _ = write!(self.buffer, "\x1b[{colour}m\x1b[K");
        }
        self.text(text);
        if self.has_colour {
            self.buffer.extend(b"\x1b[m\x1b[K");
        }
    }

    fn name(&mut self, label: &Label, sign: u8) {
        if self.is_terminal {
            self.paint(NAME, printable(&label.path).as_bytes())
        } else {
            self.paint(NAME, &label.path)
        }
        match sign {
            _ if self.shown.null => self.buffer.push(0),
            b'\n' => self.buffer.push(sign),
            _ => self.paint(SIGN, &[sign]),
        }
    }

    fn start_line(&mut self, label: &Label, number: u64, sign: u8) {
        if self.has_names {
            self.name(label, sign);
        }
        if self.shown.line_number {
            self.paint(NUMBER, number.to_string().as_bytes());
            self.paint(SIGN, &[sign]);
        }
    }

    fn json(&mut self, label: &Label, mut object: Value) {
        object["version"] = json!(label.version.map(|(number, _)| number));
        object["time"] = json!(label.version.map(|(_, time)| timestamp(time).to_string()));
        let _ = writeln!(self.buffer, "{}", with_path(object, "path", &label.path));
    }

    fn flush(&mut self) {
        emit(&self.buffer);
        self.buffer.clear();
    }

    fn complain(&mut self, label: &Label, complaint: &str) {
        self.flush();
        warn(&printable(
            &[
                b"annal grep: ",
                &label.path[..],
                b": ",
                complaint.as_bytes(),
            ]
            .concat(),
        ));
    }

    fn record(&mut self, label: &Label, record: &Record) {
        let text = self.matcher.text_of(record.bytes);
        let sign = if record.is_selected { b':' } else { b'-' };
        let has_spans = self.shown.only_matching || (self.has_colour && !self.is_json);
        let spans = if has_spans {
            self.matcher.spans(text)
        } else {
            Vec::new()
        };
        if self.is_json {
            let parts = if self.shown.only_matching {
                spans
            } else {
                std::iter::once(0..text.len()).collect()
            };
            let errors = self.matcher.errors_in(text);
            for part in parts {
                let object = json!({ "line": record.line, "errors": errors, "context": !record.is_selected });
                self.json(label, with_path(object, "text", &text[part]));
            }
        } else if self.shown.only_matching {
            for span in spans {
                self.start_line(label, record.line, sign);
                self.paint(MATCH, &text[span]);
                self.buffer.push(b'\n');
            }
        } else {
            if std::mem::replace(&mut self.has_printed, true)
                && self.has_context
                && !record.is_adjacent
            {
                self.paint(SIGN, b"--");
                self.buffer.push(b'\n');
            }
            self.start_line(label, record.line, sign);
            let mut done = 0;
            for span in spans {
                self.text(&text[std::mem::replace(&mut done, span.end)..span.start]);
                self.paint(MATCH, &text[span]);
            }
            self.text(&record.bytes[done..]);
            if !record.bytes.ends_with(b"\n") {
                self.buffer.push(b'\n');
            }
        }
    }

    fn end(&mut self, label: &Label, selected: u64) {
        let Shown {
            files_with_matches,
            files_without_match,
            count,
            quiet,
            ..
        } = *self.shown;
        let is_listed = if selected > 0 {
            files_with_matches
        } else {
            files_without_match
        };
        let is_counted = count && !files_with_matches && !files_without_match;
        match (self.is_json, is_listed, is_counted) {
            _ if quiet => {}
            (_, false, false) => {}
            (true, ..) => self.json(
                label,
                if is_counted {
                    json!({ "count": selected })
                } else {
                    json!({})
                },
            ),
            (false, true, _) => self.name(label, b'\n'),
            (false, false, true) => {
                if self.has_names {
                    self.name(label, b':');
                }
                let _ = writeln!(self.buffer, "{selected}");
            }
        }
    }

    pub fn hear(&mut self, label: &Label, event: Event) -> Flow {
        let shown = self.shown;
        match event {
            Event::Record(record) => {
                self.selected += u64::from(record.is_selected);
                self.has_matched = self.has_matched || record.is_selected;
                match (record.is_binary, record.is_selected) {
                    // Another thread may be waiting for a pipe that never ends.
                    _ if shown.quiet => std::process::exit(0),
                    _ if shown.count || shown.files_with_matches || shown.files_without_match => {}
                    (false, _) => self.record(label, &record),
                    (true, false) => {}
                    (true, true) => {
                        if self.is_json {
                            self.json(label, json!({ "binary": true }))
                        } else {
                            self.complain(label, "binary file matches")
                        }
                        return Flow::Break(Stop::Source);
                    }
                }
            }
            Event::Pause => self.flush(),
            Event::End(Ok(())) => {
                let selected = std::mem::take(&mut self.selected);
                self.end(label, selected);
                if self.is_terminal {
                    self.flush();
                }
            }
            Event::End(Err(error)) => {
                self.selected = 0;
                self.has_failed = true;
                if !shown.no_messages {
                    self.complain(
                        label,
                        error
                            .to_string()
                            .split(" (os error")
                            .next()
                            .unwrap_or_default(),
                    );
                }
            }
        }
        if self.buffer.len() >= BUFFER_BYTES {
            self.flush();
        }
        Flow::Continue(())
    }

    pub fn finish(mut self) -> Answer {
        self.flush();
        match (self.has_matched, self.has_failed) {
            (true, false) => Answer::Yes,
            (_, true) => Answer::Failed,
            _ => Answer::No,
        }
    }
}

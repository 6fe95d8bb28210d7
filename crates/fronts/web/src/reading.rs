//! A file's content for the page: as lines, as Markdown or as a table. None of it is HTML.

use std::io::{self, BufRead, BufReader, Read};

use annal_document::{Format, Reader};
use annal_fs::{Errno, Kind};
use annal_gate::{Held, Opened, Tree};
use encoding_rs_io::DecodeReaderBytesBuilder;
use pulldown_cmark::{Event, Options, Parser, Tag};
use serde_json::{Value, json};

use crate::message::{Parameters, Problem, Result};

const MAX_LINES: usize = 5000;
const MAX_BYTES: usize = 512 << 10;
const MAX_LINE_BYTES: usize = 16 << 10;
/// On the way to a line.
const MAX_SKIPPED_BYTES: u64 = 1 << 30;
const MAX_ROWS: usize = 2000;
const MAX_COLUMNS: usize = 200;
/// Of Markdown's elements.
const MAX_DEPTH: usize = 64;

/// `form` is `lines`, `markdown` or `table`.
pub fn read_as(form: &str, tree: &Tree, parameters: &Parameters) -> Result<Value> {
    match form {
        "markdown" => markdown(tree, parameters),
        "table" => table(tree, parameters),
        _ => lines(tree, parameters),
    }
}

struct File {
    opened: Opened,
    held: Held,
    offset: u64,
}

impl Read for File {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let bytes = self.opened.read(self.offset, out)?;
        self.offset += bytes as u64;
        Ok(bytes)
    }
}

fn failed(error: io::Error) -> Problem {
    Errno::from_io_error(&error).unwrap_or(Errno::IO).into()
}

impl File {
    fn open(tree: &Tree, parameters: &Parameters) -> Result<Self> {
        let held = tree.walk(&parameters.path("path")?)?;
        if held.attributes.kind != Kind::File {
            return Err(Problem::malformed("it is not a file"));
        }
        Ok(Self {
            opened: tree.open(held.node(), false)?,
            held,
            offset: 0,
        })
    }

    /// As UTF-8, whatever mark it starts with.
    fn decoded(self) -> impl Read {
        DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(self)
    }

    /// Its first lines, and whether it has more.
    fn start(self) -> Result<(String, bool)> {
        let mut bytes = Vec::new();
        self.decoded()
            .take(MAX_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .map_err(failed)?;
        let has_more = bytes.len() > MAX_BYTES;
        if has_more {
            bytes.truncate(
                bytes
                    .iter()
                    .rposition(|byte| *byte == b'\n')
                    .unwrap_or(MAX_BYTES),
            );
        }
        Ok((String::from_utf8_lossy(&bytes).into(), has_more))
    }

    /// `None` if it is no document. The turn is to be held for as long as the text.
    fn text_of_document(&mut self, name: &[u8]) -> Result<Option<(String, Reader)>> {
        let mut start = [0; 4];
        self.opened.read(0, &mut start)?;
        let Some(format) = Format::of_name(name).filter(|format| format.fits(&start)) else {
            return Ok(None);
        };
        let refused = |error| {
            Problem::new(
                422,
                format!("its text cannot be read: {error}"),
                "download it to open it",
            )
        };
        if self.held.attributes.size > annal_document::MAX_BYTES {
            return Err(refused(annal_document::Error::TooLarge));
        }
        let reader = Reader::await_turn();
        let mut document = Vec::new();
        self.take(annal_document::MAX_BYTES)
            .read_to_end(&mut document)
            .map_err(failed)?;
        Ok(Some((
            reader.text_of(format, &document).map_err(refused)?,
            reader,
        )))
    }
}

/// Some lines, from the one numbered `from`. There are none if it is not text.
fn lines(tree: &Tree, parameters: &Parameters) -> Result<Value> {
    let mut file = File::open(tree, parameters)?;
    let document = file.text_of_document(&parameters.path("name")?)?;
    let text: Box<dyn Read> = match &document {
        Some((text, _)) => Box::new(text.as_bytes()),
        None => Box::new(file.decoded()),
    };
    let mut text = BufReader::with_capacity(64 << 10, text.take(MAX_SKIPPED_BYTES));
    if text.fill_buf().map_err(failed)?.contains(&0) {
        return Ok(json!({ "lines": null }));
    }
    for _ in 1..parameters.number::<u64>("from")? {
        if text.skip_until(b'\n').map_err(failed)? == 0 {
            break;
        }
    }
    let mut lines = Vec::new();
    let mut bytes = 0;
    while lines.len() < MAX_LINES && bytes < MAX_BYTES {
        let mut line = Vec::new();
        let read = text
            .by_ref()
            .take(MAX_LINE_BYTES as u64)
            .read_until(b'\n', &mut line);
        if read.map_err(failed)? == 0 {
            break;
        }
        bytes += line.len();
        if line.pop_if(|last| *last == b'\n').is_none()
            && text.skip_until(b'\n').map_err(failed)? > 1
        {
            line.extend("…".as_bytes());
        }
        line.pop_if(|last| *last == b'\r');
        lines.push(String::from_utf8_lossy(&line).into_owned());
    }
    let has_more = !text.fill_buf().map_err(failed)?.is_empty();
    Ok(json!({ "lines": lines, "has_more": has_more, "is_of_document": document.is_some() }))
}

/// An element for the page to make. Its children follow.
fn element(tag: Tag) -> Value {
    let name = match tag {
        Tag::Heading { level, .. } => return json!({ "tag": level.to_string() }),
        Tag::List(Some(start)) => return json!({ "tag": "ol", "start": start }),
        Tag::Link { dest_url, .. } => return json!({ "tag": "a", "url": *dest_url }),
        Tag::Image { dest_url, .. } => return json!({ "tag": "img", "url": *dest_url }),
        Tag::Paragraph => "p",
        Tag::BlockQuote(_) => "blockquote",
        Tag::CodeBlock(_) | Tag::HtmlBlock | Tag::MetadataBlock(_) => "pre",
        Tag::List(None) => "ul",
        Tag::Item => "li",
        Tag::Table(_) => "table",
        Tag::TableHead | Tag::TableRow => "tr",
        Tag::TableCell => "td",
        Tag::Emphasis => "em",
        Tag::Strong => "strong",
        Tag::Strikethrough => "s",
        _ => "span",
    };
    json!({ "tag": name })
}

/// A flat list: a string is text, an object opens an element, and `null` closes the last one.
fn markdown(tree: &Tree, parameters: &Parameters) -> Result<Value> {
    let (text, has_more) = File::open(tree, parameters)?.start()?;
    let options = Options::ENABLE_TABLES
        | Options::ENABLE_STRIKETHROUGH
        | Options::ENABLE_TASKLISTS
        | Options::ENABLE_YAML_STYLE_METADATA_BLOCKS;
    let mut parts = Vec::new();
    let mut depth = 0;
    for event in Parser::new_ext(&text, options) {
        match event {
            Event::Start(tag) => {
                depth += 1;
                parts.extend((depth <= MAX_DEPTH).then(|| element(tag)));
            }
            Event::End(_) => {
                parts.extend((depth <= MAX_DEPTH).then_some(Value::Null));
                depth -= 1;
            }
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                parts.push(json!(*text))
            }
            Event::Code(text) => {
                parts.extend([json!({ "tag": "code" }), json!(*text), Value::Null])
            }
            Event::HardBreak => parts.extend([json!({ "tag": "br" }), Value::Null]),
            Event::Rule => parts.extend([json!({ "tag": "hr" }), Value::Null]),
            Event::TaskListMarker(is_done) => {
                parts.push(json!(if is_done { "☑ " } else { "☐ " }))
            }
            _ => parts.push(json!(" ")),
        }
    }
    Ok(json!({ "parts": parts, "has_more": has_more }))
}

fn table(tree: &Tree, parameters: &Parameters) -> Result<Value> {
    let (text, mut has_more) = File::open(tree, parameters)?.start()?;
    let records = |delimiter: u8| {
        let mut reader = csv::ReaderBuilder::new();
        reader
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter);
        reader.from_reader(text.as_bytes()).into_records().flatten()
    };
    // Where a comma is the decimal sign, spreadsheets write semicolons.
    let columns = |delimiter: &u8| {
        records(*delimiter)
            .take(10)
            .map(|record| record.len())
            .min()
    };
    let delimiter = [b',', b';', b'\t']
        .into_iter()
        .max_by_key(columns)
        .expect("there are three");
    let mut rows = Vec::new();
    for record in records(delimiter).take(MAX_ROWS + 1) {
        has_more |= record.len() > MAX_COLUMNS || rows.len() == MAX_ROWS;
        rows.push(json!(record.iter().take(MAX_COLUMNS).collect::<Vec<_>>()));
    }
    rows.truncate(MAX_ROWS);
    Ok(json!({ "rows": rows, "has_more": has_more }))
}

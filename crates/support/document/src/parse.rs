//! From a document's bytes to its text.

use std::error::Error;
use std::io::{self, Cursor};

use calamine::{Data, Reader};
use roxmltree::{Document, Node};

use crate::Format;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Where a Word document has text, in the order in which it is given.
const WORD_PARTS: [&str; 6] = [
    "document",
    "header",
    "footer",
    "footnotes",
    "endnotes",
    "comments",
];
/// OpenDocument gives a run of spaces as a count.
const MAX_SPACES: usize = 80;

pub fn is_for_lack_of_memory(error: &(dyn Error + 'static)) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::OutOfMemory)
}

pub fn text_of(format: Format, document: &[u8]) -> Result<String> {
    let text = match format {
        Format::Pdf => pdf_extract::extract_text_from_mem(document)?,
        Format::Word => word(document)?,
        Format::Sheets => sheets(document)?,
        Format::OpenDocument => paragraphs(document, &["content.xml".into()])?,
    };
    let lines = text
        .lines()
        .map(str::trim_end)
        .filter(|line| !line.is_empty());
    Ok(lines.map(|line| line.replace('\0', "") + "\n").collect())
}

fn word(document: &[u8]) -> Result<String> {
    let archive = zip::ZipArchive::new(Cursor::new(document))?;
    let mut parts = Vec::new();
    for name in archive.file_names() {
        let name = name?;
        let stem = name
            .strip_prefix("word/")
            .and_then(|name| name.strip_suffix(".xml"));
        let kind = stem.map(|stem| stem.trim_end_matches(|last: char| last.is_ascii_digit()));
        if let Some(rank) = WORD_PARTS.iter().position(|part| Some(*part) == kind) {
            parts.push((rank, name.into_owned()));
        }
    }
    parts.sort();
    if !matches!(parts.first(), Some((0, _))) {
        return Err("it has no body".into());
    }
    paragraphs(
        document,
        &parts.into_iter().map(|(_, name)| name).collect::<Vec<_>>(),
    )
}

/// Of some members of a zip, in Word's XML or OpenDocument's.
fn paragraphs(document: &[u8], members: &[String]) -> Result<String> {
    let mut archive = zip::ZipArchive::new(Cursor::new(document))?;
    let mut text = String::new();
    for member in members {
        let xml = io::read_to_string(archive.by_name(member)?)?;
        gather(Document::parse(&xml)?.root(), false, &mut text);
    }
    Ok(text)
}

/// `is_prose` says whether the text nodes here are the author's, and not the file's indentation.
fn gather(parent: Node, is_prose: bool, text: &mut String) {
    for node in parent.children() {
        let tag = node.tag_name();
        let is_open_document = tag
            .namespace()
            .is_some_and(|name| name.contains("opendocument"));
        match tag.name() {
            _ if node.is_text() && is_prose => *text += node.text().unwrap_or_default(),
            // What has been deleted, what is there twice, and tab stops.
            "del" | "moveFrom" | "tracked-changes" | "Fallback" | "pPr" | "binary-data" => {}
            "p" | "h" => {
                gather(node, is_open_document, text);
                text.push('\n');
            }
            "t" => gather(node, true, text),
            "tab" => text.push('\t'),
            "br" | "cr" | "line-break" => text.push('\n'),
            "noBreakHyphen" => text.push('-'),
            "s" if is_open_document => {
                let count = node.attributes().find(|attribute| attribute.name() == "c");
                let count = count.and_then(|count| count.value().parse().ok());
                *text += &" ".repeat(count.unwrap_or(1).min(MAX_SPACES));
            }
            _ => gather(node, is_prose, text),
        }
    }
}

fn sheets(document: &[u8]) -> Result<String> {
    let mut book = calamine::open_workbook_auto_from_rs(Cursor::new(document))?;
    let mut text = String::new();
    for name in book.sheet_names() {
        text += &format!("[{name}]\n");
        for row in book.worksheet_range(&name)?.rows() {
            text += &row.iter().map(show_cell).collect::<Vec<_>>().join("\t");
            text.push('\n');
        }
    }
    Ok(text)
}

fn show_cell(cell: &Data) -> String {
    let date = match cell {
        Data::DateTime(date) if date.is_datetime() => date.as_datetime(),
        _ => None,
    };
    match date {
        Some(date) => date.to_string().replace(" 00:00:00", ""),
        None => cell.to_string().replace(['\n', '\r', '\t'], " "),
    }
}

//! The XML of requests and replies.

use std::fmt::Write;

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;
use roxmltree::{Document, Node, ParsingOptions};

use crate::message::{Problem, Reply, Request, Result};

pub const DAV: &str = "DAV:";
pub const TYPE: &str = "application/xml; charset=utf-8";
pub const START: &str = r#"<?xml version="1.0" encoding="utf-8"?>"#;
pub const MULTISTATUS: [&str; 2] = [r#"<D:multistatus xmlns:D="DAV:">"#, "</D:multistatus>\n"];
const MAX_BYTES: usize = 64 << 10;
/// It bounds their nesting too.
const MAX_NODES: u32 = 512;
/// A namespace is written out again for each element and attribute that is in it.
const MAX_NAMESPACE_BYTES: usize = 256;
const MAX_ATTRIBUTES: usize = 8;

/// A namespace and a name in it.
pub type Name = (String, String);

/// Empty if there is none.
pub fn body(request: &mut Request) -> Result<String> {
    let bytes = request.whole_body(MAX_BYTES)?;
    let mut text = String::new();
    let mut decoded = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(&bytes[..]);
    decoded
        .read_to_string(&mut text)
        .map_err(|_| Problem::malformed("the XML is not in UTF-8 or UTF-16"))?;
    Ok(text.trim().into())
}

/// It may have no DTD, so no entity can expand.
pub fn parse<'a>(text: &'a str, root: &str) -> Result<Document<'a>> {
    let parsed = Document::parse_with_options(
        text,
        ParsingOptions {
            nodes_limit: MAX_NODES,
            ..Default::default()
        },
    );
    let document = parsed.map_err(|error| {
        Problem::new(
            400,
            format!("the XML does not parse: {error}"),
            format!("it may have {MAX_NODES} nodes"),
        )
    })?;
    let is_improper = |node: Node| {
        node.attributes().len() > MAX_ATTRIBUTES
            || node.namespaces().any(|space| {
                space.uri().len() > MAX_NAMESPACE_BYTES
                    || (space.name().is_some() && space.uri().is_empty())
            })
    };
    if !document.root_element().has_tag_name((DAV, root)) || document.descendants().any(is_improper)
    {
        return Err(Problem::malformed(format!(
            "the XML is not a proper {root}"
        )));
    }
    Ok(document)
}

pub fn elements<'a, 'b>(node: Node<'a, 'b>) -> impl Iterator<Item = Node<'a, 'b>> {
    node.children().filter(Node::is_element)
}

pub fn child<'a, 'b>(node: Node<'a, 'b>, name: &str) -> Option<Node<'a, 'b>> {
    node.children()
        .find(|child| child.has_tag_name((DAV, name)))
}

pub fn name_of(node: Node) -> Name {
    (
        node.tag_name().namespace().unwrap_or_default().into(),
        node.tag_name().name().into(),
    )
}

fn escape(text: &str) -> String {
    let escaped = |sign: char| {
        if "<>&\"\r\n\t".contains(sign) {
            format!("&#{};", sign as u32)
        } else {
            sign.into()
        }
    };
    text.chars().map(escaped).collect()
}

pub fn empty((space, name): &Name) -> String {
    format!(r#"<{name} xmlns="{}"/>"#, escape(space))
}

/// An element that declares each namespace that it uses.
pub fn standalone(node: Node) -> String {
    if !node.is_element() {
        return escape(node.text().filter(|_| node.is_text()).unwrap_or_default());
    }
    let (space, name) = name_of(node);
    let mut text = format!(r#"<{name} xmlns="{}""#, escape(&space));
    for (number, attribute) in node.attributes().enumerate() {
        let prefix = match attribute.namespace() {
            None => String::new(),
            Some(roxmltree::NS_XML_URI) => "xml:".into(),
            Some(space) => format!(r#"xmlns:a{number}="{}" a{number}:"#, escape(space)),
        };
        let _ = write!(
            text,
            r#" {prefix}{}="{}""#,
            attribute.name(),
            escape(attribute.value())
        );
    }
    format!(
        "{text}>{}</{name}>",
        node.children().map(standalone).collect::<String>()
    )
}

/// Like [`standalone`], with the language that it inherits.
pub fn property(node: Node) -> String {
    let language = (roxmltree::NS_XML_URI, "lang");
    let mut text = standalone(node);
    if let Some(inherited) = node.ancestors().find_map(|above| above.attribute(language))
        && !node.has_attribute(language)
    {
        text.insert_str(
            1 + node.tag_name().name().len(),
            &format!(r#" xml:lang="{}""#, escape(inherited)),
        );
    }
    text
}

/// Each group of properties has a status, and is left out if it is empty.
pub fn response(href: &str, groups: &[(&str, &str)]) -> String {
    let group = |(status, properties): &(&str, &str)| {
        format!(
            "<D:propstat><D:prop>{properties}</D:prop><D:status>HTTP/1.1 \
             {status}</D:status></D:propstat>"
        )
    };
    let has_none = groups.iter().all(|(_, properties)| properties.is_empty());
    let groups = groups
        .iter()
        .enumerate()
        .filter(|(at, (_, properties))| !properties.is_empty() || (has_none && *at == 0));
    format!(
        "<D:response><D:href>{href}</D:href>{}</D:response>",
        groups.map(|(_, own)| group(own)).collect::<String>()
    )
}

pub fn multistatus(responses: &str) -> Reply {
    Reply::new(207).whole(
        TYPE,
        [START, MULTISTATUS[0], responses, MULTISTATUS[1]].concat(),
    )
}

//! `PROPFIND` and `PROPPATCH`. What clients store is kept as XML in one extended attribute, so it changes at once.

use annal_fs::{AttributeChange, Attributes, Errno, Kind, NodeId, SetTime, Stale, Xattr};
use annal_gate::Tree;

use super::conditions::{date_of, parse_date, tag_of};
use super::locks::{Locks, Reach, SUPPORTED};
use super::xml::{self, DAV, Name};
use super::{Call, href, is_shown};
use crate::message::{Problem, Reply, Result};

const ATTRIBUTE: &[u8] = b"user.annal.dav";
const PART_BYTES: usize = 64 << 10;
/// The last two are told only to those who ask for them.
const LIVE: [&str; 10] = [
    "resourcetype",
    "getcontentlength",
    "getlastmodified",
    "creationdate",
    "getetag",
    "getcontenttype",
    "supportedlock",
    "lockdiscovery",
    "quota-available-bytes",
    "quota-used-bytes",
];
const OK: &str = "200 OK";

/// Each with its element. Anyone with a mount can set the attribute, so it is never passed on as it is.
fn stored(tree: &Tree, node: NodeId) -> annal_fs::Result<Vec<(Name, String)>> {
    let text = match tree.files.get_xattr(&tree.caller, node, ATTRIBUTE) {
        Err(Errno::NODATA | Errno::ACCESS) => return Ok(Vec::new()),
        value => String::from_utf8(value?).unwrap_or_default(),
    };
    let list = |all: roxmltree::Document| {
        xml::elements(all.root_element()).map(|one| (xml::name_of(one), xml::standalone(one))).collect()
    };
    Ok(xml::parse(&text, "prop").map(list).unwrap_or_default())
}

fn store(tree: &Tree, node: NodeId, properties: &[(Name, String)]) -> Result<()> {
    let text = format!(
        r#"<prop xmlns="DAV:">{}</prop>"#,
        properties.iter().map(|(_, element)| &element[..]).collect::<String>()
    );
    xml::parse(&text, "prop").map_err(|_| Problem::new(507, "it has too many properties", "remove some"))?;
    match tree.files.set_xattr(
        &tree.caller,
        node,
        ATTRIBUTE,
        if properties.is_empty() { Xattr::Remove } else { Xattr::Set(text.as_bytes()) },
    ) {
        Err(Errno::NODATA) => {}
        set => set?,
    }
    tree.shortcuts.announce(Stale::Node(node));
    Ok(())
}

/// With the other extended attributes of users. Properties that only the target has go.
pub fn copy(tree: &Tree, from: NodeId, to: NodeId) -> Result<()> {
    if !stored(tree, to)?.is_empty() {
        store(tree, to, &[])?;
    }
    for name in tree.files.list_xattrs(from)?.iter().filter(|name| name.starts_with(b"user.")) {
        tree.files.set_xattr(&tree.caller, to, name, Xattr::Set(&tree.files.get_xattr(&tree.caller, from, name)?))?;
    }
    Ok(())
}

enum Wanted {
    All,
    Names,
    These(Vec<Name>),
}

struct Lister {
    tree: Tree,
    volume: String,
    root: Vec<u8>,
    locks: Locks,
    wanted: Wanted,
}

impl Lister {
    fn live(&self, name: &str, path: &[u8], of: &Attributes) -> Option<String> {
        let value = match (name, of.kind) {
            ("resourcetype", kind) => if kind == Kind::Folder { "<D:collection/>" } else { "" }.into(),
            ("getcontentlength", Kind::File) => of.size.to_string(),
            ("getlastmodified", _) => date_of(of.modified).to_string(),
            ("creationdate", _) => jiff::Timestamp::from_second(of.born.seconds).ok()?.to_string(),
            ("getetag", _) => tag_of(of),
            ("getcontenttype", Kind::File) => crate::guard::media_type(path).into(),
            ("supportedlock", _) => SUPPORTED.into(),
            ("lockdiscovery", _) => self
                .locks
                .on(&[&self.root, path].concat(), Reach::Itself)
                .map(|lock| lock.describe(&self.volume, &self.root))
                .collect(),
            ("quota-available-bytes", Kind::Folder) => self.tree.files.usage().free_bytes.to_string(),
            ("quota-used-bytes", Kind::Folder) => self.tree.files.usage().used_bytes.to_string(),
            _ => return None,
        };
        Some(if matches!(self.wanted, Wanted::Names) {
            format!("<D:{name}/>")
        } else {
            format!("<D:{name}>{value}</D:{name}>")
        })
    }

    fn describe(&self, path: &[u8], of: &Attributes) -> annal_fs::Result<String> {
        let (stored, mut found, mut missing) = (stored(&self.tree, of.node)?, String::new(), String::new());
        if let Wanted::These(names) = &self.wanted {
            for name in names {
                let own = || stored.iter().find(|(own, _)| own == name).map(|(_, element)| element.clone());
                match (name.0 == DAV).then(|| self.live(&name.1, path, of)).flatten().or_else(own) {
                    Some(element) => found += &element,
                    None => missing += &xml::empty(name),
                }
            }
        } else {
            found.extend(LIVE[..LIVE.len() - 2].iter().filter_map(|name| self.live(name, path, of)));
            found.extend(
                stored.into_iter().map(
                    |(name, element)| if matches!(self.wanted, Wanted::Names) { xml::empty(&name) } else { element },
                ),
            );
        }
        Ok(xml::response(
            &href(&self.volume, path, of.kind == Kind::Folder),
            &[(OK, &found), ("404 Not Found", &missing)],
        ))
    }
}

/// Windows looks at each folder on the way to a volume.
pub fn above_volumes() -> Reply {
    xml::multistatus(&xml::response("/dav/", &[(OK, "<D:resourcetype><D:collection/></D:resourcetype>")]))
}

pub fn find(call: &mut Call) -> Result<Reply> {
    let text = xml::body(call.request)?;
    let document = (!text.is_empty()).then(|| xml::parse(&text, "propfind")).transpose()?;
    let child = |name| document.as_ref().and_then(|document| xml::child(document.root_element(), name));
    let wanted = match child("prop") {
        Some(names) => Wanted::These(xml::elements(names).map(xml::name_of).collect()),
        None if child("propname").is_some() => Wanted::Names,
        None => Wanted::All,
    };
    let (found, path, locks) =
        (call.target()?, call.path.clone(), call.shared.locks.lock().near(&call.place(&call.path)));
    let lister =
        Lister { tree: call.tree.clone(), volume: call.door.volume().into(), root: call.door.place(), locks, wanted };
    let own = lister.describe(&path, &found.attributes)?;
    match call.request.header("depth") {
        depth if depth == Some("0") || found.attributes.kind != Kind::Folder => return Ok(xml::multistatus(&own)),
        Some("1") => drop(call.tree.open(found.node(), false)?),
        _ => {
            let text = format!("{}<D:error xmlns:D=\"DAV:\"><D:propfind-finite-depth/></D:error>\n", xml::START);
            return Ok(Reply::new(403).whole(xml::TYPE, text));
        }
    }
    Ok(Reply::new(207).stream(xml::TYPE, move |sink| {
        let mut text = [xml::START, xml::MULTISTATUS[0], &own].concat();
        lister.tree.each_entry(found.node(), |name, of| {
            if is_shown(of.kind) {
                text += &lister.describe(&[&path, &b"/"[..], name].concat(), of)?;
            }
            Ok(text.len() < PART_BYTES || sink(std::mem::take(&mut text).into()))
        })?;
        sink((text + xml::MULTISTATUS[1]).into());
        Ok(())
    }))
}

pub fn patch(call: &mut Call) -> Result<Reply> {
    let text = xml::body(call.request)?;
    let (document, _turn, found) = (xml::parse(&text, "propertyupdate")?, call.take_turn(&call.path), call.target()?);
    call.require_unlocked(&call.path, Reach::Itself, &call.require_conditions(Some(&found.attributes))?)?;
    // Properties that cannot be read would be dropped.
    drop(call.tree.open(found.node(), false)?);
    let (mut properties, mut modified, mut allowed, mut protected) =
        (stored(&call.tree, found.node())?, None, String::new(), String::new());
    for order in xml::elements(document.root_element()) {
        let sets = order.has_tag_name((DAV, "set"));
        for property in xml::child(order, "prop")
            .into_iter()
            .flat_map(xml::elements)
            .filter(|_| sets || order.has_tag_name((DAV, "remove")))
        {
            let name = xml::name_of(property);
            *if name.0 == DAV && LIVE.contains(&&name.1[..]) { &mut protected } else { &mut allowed } +=
                &xml::empty(&name);
            properties.retain(|(own, _)| *own != name);
            match property
                .text()
                .and_then(parse_date)
                .filter(|_| property.has_tag_name(("urn:schemas-microsoft-com:", "Win32LastModifiedTime")))
            {
                Some(time) if sets => modified = Some(SetTime::To(time)),
                _ => properties.extend(sets.then(|| (name, xml::standalone(property)))),
            }
        }
    }
    if protected.is_empty() {
        if modified.is_some() {
            call.tree.files.set_attributes(
                &call.tree.caller,
                found.node(),
                &AttributeChange { modified, ..Default::default() },
            )?;
        }
        store(&call.tree, found.node(), &properties)?;
    }
    let status = if protected.is_empty() { OK } else { "424 Failed Dependency" };
    let href = call.href(&call.path, found.attributes.kind == Kind::Folder);
    Ok(xml::multistatus(&xml::response(&href, &[(status, &allowed), ("403 Forbidden", &protected)])))
}

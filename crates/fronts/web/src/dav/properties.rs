//! `PROPFIND` and `PROPPATCH`. What clients store is kept as XML in one extended attribute, so it
//! changes at once.

use annal_fs::{AttributeChange, Attributes, Errno, Kind, NodeId, SetTime, Stale, Time, Xattr};
use annal_gate::Tree;

use super::conditions::{date_of, parse_date, tag_of};
use super::locks::{Locks, Reach, SUPPORTED};
use super::xml::{self, DAV, Name};
use super::{Call, Shared, href, is_shown};
use crate::Door;
use crate::message::{Problem, Reply, Request, Result};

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
/// The modification time as Windows sets it, as a date, and as rclone does, in seconds.
const WINDOWS_TIME: (&str, &str) = ("urn:schemas-microsoft-com:", "Win32LastModifiedTime");
const OWNCLOUD_TIME: (&str, &str) = (DAV, "lastmodified");

/// Each with its element. Anyone with a mount can set the attribute, so it is never passed on as it
/// is.
fn stored(tree: &Tree, node: NodeId) -> annal_fs::Result<Vec<(Name, String)>> {
    let text = match tree.files.get_xattr(&tree.caller, node, ATTRIBUTE) {
        Err(Errno::NODATA | Errno::ACCESS) => return Ok(Vec::new()),
        value => String::from_utf8(value?).unwrap_or_default(),
    };
    let list = |all: roxmltree::Document| {
        xml::elements(all.root_element())
            .map(|one| (xml::name_of(one), xml::standalone(one)))
            .collect()
    };
    Ok(xml::parse(&text, "prop").map(list).unwrap_or_default())
}

fn store(tree: &Tree, node: NodeId, properties: &[(Name, String)]) -> Result<()> {
    let text = format!(
        r#"<prop xmlns="DAV:">{}</prop>"#,
        properties
            .iter()
            .map(|(_, element)| &element[..])
            .collect::<String>()
    );
    xml::parse(&text, "prop")
        .map_err(|_| Problem::new(507, "it has too many properties", "remove some"))?;
    match tree.files.set_xattr(
        &tree.caller,
        node,
        ATTRIBUTE,
        if properties.is_empty() {
            Xattr::Remove
        } else {
            Xattr::Set(text.as_bytes())
        },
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
    for name in tree
        .files
        .list_xattrs(from)?
        .iter()
        .filter(|name| name.starts_with(b"user."))
    {
        tree.files.set_xattr(
            &tree.caller,
            to,
            name,
            Xattr::Set(&tree.files.get_xattr(&tree.caller, from, name)?),
        )?;
    }
    Ok(())
}

enum Wanted {
    /// With those that are told only to whoever asks for them.
    All(Vec<Name>),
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
            ("resourcetype", kind) => if kind == Kind::Folder {
                "<D:collection/>"
            } else {
                ""
            }
            .into(),
            ("getcontentlength", Kind::File) => of.size.to_string(),
            ("getlastmodified", _) => date_of(of.modified).to_string(),
            ("creationdate", _) => jiff::Timestamp::from_second(of.born.seconds)
                .ok()?
                .to_string(),
            ("getetag", _) => tag_of(&self.tree, of),
            ("getcontenttype", Kind::File) => crate::guard::media_type(path).into(),
            ("supportedlock", _) => SUPPORTED.into(),
            ("lockdiscovery", _) => self
                .locks
                .on(&[&self.root, path].concat(), Reach::Itself)
                .map(|lock| lock.describe(&self.volume, &self.root))
                .collect(),
            ("quota-available-bytes", Kind::Folder) => {
                self.tree.files.usage().free_bytes.to_string()
            }
            ("quota-used-bytes", Kind::Folder) => self.tree.files.usage().used_bytes.to_string(),
            _ => return None,
        };
        Some(if matches!(self.wanted, Wanted::Names) {
            format!("<D:{name}/>")
        } else {
            format!("<D:{name}>{value}</D:{name}>")
        })
    }

    /// Whatever is set under these names becomes the modification time, so that is what they give
    /// back.
    fn time(&self, (space, name): &Name, of: &Attributes) -> Option<String> {
        let value = match (&space[..], &name[..]) {
            WINDOWS_TIME => date_of(of.modified).to_string(),
            OWNCLOUD_TIME => of.modified.seconds.to_string(),
            _ => return None,
        };
        Some(format!(r#"<{name} xmlns="{space}">{value}</{name}>"#))
    }

    fn describe(&self, path: &[u8], of: &Attributes) -> annal_fs::Result<String> {
        let stored = stored(&self.tree, of.node)?;
        let mut found = String::new();
        let mut missing = String::new();
        let always = &LIVE[..LIVE.len() - 2];
        let is_listed = !matches!(self.wanted, Wanted::These(_));
        if is_listed {
            found.extend(always.iter().filter_map(|name| self.live(name, path, of)));
            for (name, element) in &stored {
                found += &if matches!(self.wanted, Wanted::Names) {
                    xml::empty(name)
                } else {
                    element.clone()
                };
            }
        }
        if let Wanted::These(names) | Wanted::All(names) = &self.wanted {
            for name in names {
                let own = stored
                    .iter()
                    .find(|(own, _)| own == name)
                    .map(|(_, element)| element.clone());
                if is_listed && (own.is_some() || (name.0 == DAV && always.contains(&&name.1[..])))
                {
                    continue;
                }
                let live = (name.0 == DAV)
                    .then(|| self.live(&name.1, path, of))
                    .flatten();
                match live.or_else(|| self.time(name, of)).or(own) {
                    Some(element) => found += &element,
                    None => missing += &xml::empty(name),
                }
            }
        }
        Ok(xml::response(
            &href(&self.volume, path, of.kind == Kind::Folder),
            &[(OK, &found), ("404 Not Found", &missing)],
        ))
    }

    fn new(shared: &Shared, door: &dyn Door, request: &mut Request, path: &[u8]) -> Result<Self> {
        let text = xml::body(request)?;
        let document = (!text.is_empty())
            .then(|| xml::parse(&text, "propfind"))
            .transpose()?;
        let child = |name| {
            document
                .as_ref()
                .and_then(|document| xml::child(document.root_element(), name))
        };
        let names_in = |list| xml::elements(list).map(xml::name_of).collect();
        let wanted = match child("prop") {
            Some(list) => Wanted::These(names_in(list)),
            None if child("propname").is_some() => Wanted::Names,
            None => Wanted::All(child("include").map(names_in).unwrap_or_default()),
        };
        let root = door.place();
        let locks = shared.locks.lock().near(&[&root, path].concat());
        Ok(Self {
            tree: door.tree(),
            volume: door.volume().into(),
            root,
            locks,
            wanted,
        })
    }
}

/// Windows looks at each folder on the way to a volume, and GNOME makes the topmost the root of its
/// mount.
pub fn above_volume(shared: &Shared, door: &dyn Door, request: &mut Request) -> Result<Reply> {
    let lister = Lister::new(shared, door, request, b"")?;
    let mut responses = xml::response(
        "/dav/",
        &[(OK, "<D:resourcetype><D:collection/></D:resourcetype>")],
    );
    if request.header("depth") != Some("0") {
        responses += &lister.describe(b"", &lister.tree.root()?.attributes)?;
    }
    Ok(xml::multistatus(&responses))
}

pub fn find(call: &mut Call) -> Result<Reply> {
    let lister = Lister::new(call.shared, call.door, call.request, &call.path)?;
    let found = call.target()?;
    let path = call.path.clone();
    let mut own = lister.describe(&path, &found.attributes)?;
    match call.request.header("depth") {
        depth if depth == Some("0") || found.attributes.kind != Kind::Folder => {
            return Ok(xml::multistatus(&own));
        }
        Some("1") => drop(call.tree.open(found.node(), false)?),
        // Microsoft's way to ask for only the entries.
        Some("1,noroot") => {
            drop(call.tree.open(found.node(), false)?);
            own.clear();
        }
        _ => {
            let text = format!(
                "{}<D:error xmlns:D=\"DAV:\"><D:propfind-finite-depth/></D:error>\n",
                xml::START
            );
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

/// For a property that stands for the modification time, that time if it parses.
fn time_in(property: roxmltree::Node) -> Option<Option<Time>> {
    let text = property.text().unwrap_or_default().trim();
    if property.has_tag_name(WINDOWS_TIME) {
        Some(parse_date(text))
    } else if property.has_tag_name(OWNCLOUD_TIME) {
        Some(
            text.parse()
                .ok()
                .map(|seconds| Time { seconds, nanos: 0 })
                .or_else(|| parse_date(text)),
        )
    } else {
        None
    }
}

pub fn patch(call: &mut Call) -> Result<Reply> {
    let text = xml::body(call.request)?;
    let document = xml::parse(&text, "propertyupdate")?;
    let _turn = call.take_turn(&call.path);
    let found = call.target()?;
    call.require_unlocked(
        &call.path,
        Reach::Itself,
        &call.require_conditions(Some(&found.attributes))?,
    )?;
    // Properties that cannot be read would be dropped.
    drop(call.tree.open(found.node(), false)?);
    let before = stored(&call.tree, found.node())?;
    let mut properties = before.clone();
    let mut modified = None;
    let [mut allowed, mut protected, mut malformed] = [const { String::new() }; 3];
    for order in xml::elements(document.root_element()) {
        let sets = order.has_tag_name((DAV, "set"));
        if !sets && !order.has_tag_name((DAV, "remove")) {
            continue;
        }
        for property in xml::child(order, "prop")
            .into_iter()
            .flat_map(xml::elements)
        {
            let name = xml::name_of(property);
            let time = time_in(property).filter(|_| sets);
            let group = match time {
                Some(None) => &mut malformed,
                _ if name.0 == DAV && LIVE.contains(&&name.1[..]) => &mut protected,
                _ => &mut allowed,
            };
            *group += &xml::empty(&name);
            properties.retain(|(own, _)| *own != name);
            match time {
                Some(time) => modified = time.map(SetTime::To),
                None => properties.extend(sets.then(|| (name, xml::property(property)))),
            }
        }
    }
    let is_accepted = protected.is_empty() && malformed.is_empty();
    if is_accepted {
        // The properties come first, since they may not fit.
        if properties != before {
            store(&call.tree, found.node(), &properties)?;
        } else {
            call.tree.require_writable(&found.attributes)?;
        }
        if modified.is_some() {
            let change = AttributeChange {
                modified,
                ..Default::default()
            };
            call.tree
                .files
                .set_attributes(&call.tree.caller, found.node(), &change)?;
            call.tree.shortcuts.announce(Stale::Node(found.node()));
        }
    }
    let status = if is_accepted {
        OK
    } else {
        "424 Failed Dependency"
    };
    let groups = [
        (status, &allowed[..]),
        ("403 Forbidden", &protected),
        ("409 Conflict", &malformed),
    ];
    let href = call.href(&call.path, found.attributes.kind == Kind::Folder);
    Ok(xml::multistatus(&xml::response(&href, &groups)))
}

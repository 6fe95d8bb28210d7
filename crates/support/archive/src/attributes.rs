//! Extended attributes, ACLs and SELinux labels as pax records. Each has several spellings, and no
//! program reads all.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use annal_fs::Xattrs;
use data_encoding::BASE64_NOPAD;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use crate::pax::{self, Records};
use crate::{acl, header, malformed};

const XATTR: &[u8] = b"SCHILY.xattr.";
/// bsdtar's own: the name as in a URL, and the value in base 64.
const ENCODED_XATTR: &[u8] = b"LIBARCHIVE.xattr.";
const ENCODED_IN_NAMES: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'=');
const ACLS: [(&str, &[u8]); 2] = [
    ("SCHILY.acl.access", b"system.posix_acl_access"),
    ("SCHILY.acl.default", b"system.posix_acl_default"),
];
const LABEL_RECORD: &str = "RHT.security.selinux";
const LABEL_XATTR: &[u8] = b"security.selinux";

pub(crate) fn write(records: &mut Vec<u8>, xattrs: &Xattrs) {
    for (name, value) in xattrs {
        let escaped = escape(name);
        pax::put(records, &[XATTR, &escaped].concat(), value);
        // bsdtar does not undo GNU tar's escapes.
        if escaped != *name {
            let encoded = percent_encode(name, ENCODED_IN_NAMES).to_string();
            pax::put(
                records,
                &[ENCODED_XATTR, encoded.as_bytes()].concat(),
                BASE64_NOPAD.encode(value).as_bytes(),
            );
        }
        if let Some((key, _)) = ACLS.iter().find(|(_, own)| own == name)
            && let Some(text) = acl::to_text(value)
        {
            pax::put(records, key.as_bytes(), text.as_bytes());
        }
        if name == LABEL_XATTR {
            // With its final zero byte, which GNU tar passes over, since bsdtar stores this record
            // as it is.
            pax::put(records, LABEL_RECORD.as_bytes(), value);
        }
    }
}

/// What cannot be kept is described in `left_out`.
pub(crate) fn read(
    records: &Records,
    mode: u16,
    acls: &mut acl::Parser,
    left_out: &mut BTreeSet<String>,
) -> io::Result<Xattrs> {
    let mut xattrs = BTreeMap::new();
    // bsdtar writes both records, and encodes the name in both.
    let encoded: BTreeSet<&[u8]> = records
        .iter()
        .filter_map(|(key, _)| key.strip_prefix(ENCODED_XATTR))
        .collect();
    for (key, value) in records {
        if let Some(name) = key
            .strip_prefix(XATTR)
            .filter(|name| !encoded.contains(name))
        {
            xattrs.insert(unescape(name), value.clone());
        } else if let Some(name) = key.strip_prefix(ENCODED_XATTR) {
            let unpadded = value.split(|byte| *byte == b'=').next().unwrap_or_default();
            let value = BASE64_NOPAD
                .decode(unpadded)
                .map_err(|_| malformed("an attribute is not in base 64"))?;
            xattrs.insert(percent_decode(name).collect(), value);
        }
    }
    for (key, name) in ACLS {
        // The attribute is preferred, since it has numbers where the text may have names.
        if let Some(text) = pax::find(records, key).filter(|_| !xattrs.contains_key(name)) {
            let parsed = acls
                .parse(text, mode)
                .ok_or_else(|| malformed("an ACL does not parse"))?;
            for name in parsed.unknown {
                left_out.insert(format!(
                    "ACL entries for \"{}\", who is unknown on this machine",
                    name.escape_ascii()
                ));
            }
            xattrs.insert(name.to_vec(), parsed.attribute);
        }
    }
    if pax::find(records, "SCHILY.acl.ace").is_some() {
        left_out.insert("NFSv4 ACLs, which Linux does not have".into());
    }
    if let Some(label) = pax::find(records, LABEL_RECORD) {
        // libselinux stores a label with its final zero byte.
        xattrs
            .entry(LABEL_XATTR.to_vec())
            .or_insert_with(|| [header::text(label), b"\0"].concat());
    }
    Ok(xattrs.into_iter().collect())
}

/// GNU tar's way to have `=` in a name. A `%` that cannot be misread stays as it is, for the sake
/// of bsdtar.
fn escape(name: &[u8]) -> Vec<u8> {
    let mut key = Vec::new();
    for (at, byte) in name.iter().enumerate() {
        match name[at..] {
            [b'=', ..] => key.extend(b"%3D"),
            [b'%', b'2', b'5', ..] | [b'%', b'3', b'D', ..] => key.extend(b"%25"),
            _ => key.push(*byte),
        }
    }
    key
}

fn unescape(mut key: &[u8]) -> Vec<u8> {
    let mut name = Vec::new();
    loop {
        let (byte, rest) = match key {
            [] => return name,
            [b'%', b'2', b'5', rest @ ..] => (b'%', rest),
            [b'%', b'3', b'D', rest @ ..] => (b'=', rest),
            [byte, rest @ ..] => (*byte, rest),
        };
        name.push(byte);
        key = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_names_come_back_as_they_were() {
        for name in [
            "user.a=b",
            "user.100%",
            "user.%3D",
            "user.%25=",
            "user.%41 =",
            "user.%=%",
            "user.%20",
        ] {
            let xattrs = vec![(name.as_bytes().to_vec(), b"\0\n".to_vec())];
            let mut header = Vec::new();
            write(&mut header, &xattrs);
            let records = pax::parse(&header).unwrap();
            assert_eq!(
                read(
                    &records,
                    0,
                    &mut acl::Parser::default(),
                    &mut BTreeSet::new()
                )
                .unwrap(),
                xattrs,
                "{name}"
            );
        }
    }
}

//! POSIX ACLs, between the text in a tar and the extended attribute that Linux keeps.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;
const NOBODY_NAMED: u32 = u32::MAX;
const NAMES_REMEMBERED: usize = 4096;

/// With numbers for users and groups. `None` if it is not an ACL.
pub(crate) fn to_text(attribute: &[u8]) -> Option<String> {
    let mut lines = String::new();
    for entry in attribute.strip_prefix(&VERSION)?.as_chunks::<8>().0 {
        let rights = entry[2];
        let id = u32::from_le_bytes([entry[4], entry[5], entry[6], entry[7]]);
        lines += &match u16::from_le_bytes([entry[0], entry[1]]) {
            OWNER => "user::".to_owned(),
            USER => format!("user:{id}:"),
            OWNING_GROUP => "group::".to_owned(),
            GROUP => format!("group:{id}:"),
            MASK => "mask::".to_owned(),
            OTHERS => "other::".to_owned(),
            _ => return None,
        };
        for (bit, letter) in [(4, 'r'), (2, 'w'), (1, 'x')] {
            lines.push(if rights & bit == 0 { '-' } else { letter });
        }
        lines.push('\n');
    }
    Some(lines)
}

pub(crate) struct Parsed {
    pub attribute: Vec<u8>,
    /// Users and groups that have no number in the text or on this machine. Their entries are left
    /// out.
    pub unknown: Vec<Vec<u8>>,
}

/// Remembers this machine's numbers for names, since asking may go over the network.
#[derive(Default)]
pub(crate) struct Parser {
    ids: HashMap<(u16, Vec<u8>), Option<u32>>,
}

impl Parser {
    /// Takes GNU tar's form, with an entry on each line, and that of star and bsdtar, with commas
    /// and a number after each name. `mode` supplies the entries that every ACL has, if they are
    /// missing.
    pub fn parse(&mut self, text: &[u8], mode: u16) -> Option<Parsed> {
        // Linux wants the entries in this order.
        let mut entries = BTreeMap::new();
        let mut unknown = Vec::new();
        let lines = crate::header::text(text).split(|byte| *byte == b'\n');
        let uncommented = lines.filter_map(|line| line.split(|byte| *byte == b'#').next());
        for entry in uncommented.flat_map(|line| line.split(|byte| *byte == b',')) {
            let fields: Vec<&[u8]> = entry
                .split(|byte| *byte == b':')
                .map(<[u8]>::trim_ascii)
                .collect();
            let fields = match &fields[..] {
                [b"default" | b"d", rest @ ..] => rest,
                all => all,
            };
            let (tag, name, rights, number) = match *fields {
                [b""] => continue,
                [tag, rights] => (tag, &b""[..], rights, None),
                [tag, name, rights] => (tag, name, rights, None),
                [tag, name, rights, number] => (tag, name, rights, Some(number)),
                _ => return None,
            };
            let tag = match (tag, name.is_empty()) {
                (b"user" | b"u", true) => OWNER,
                (b"user" | b"u", false) => USER,
                (b"group" | b"g", true) => OWNING_GROUP,
                (b"group" | b"g", false) => GROUP,
                (b"mask" | b"m", true) => MASK,
                (b"other" | b"o", true) => OTHERS,
                _ => return None,
            };
            let rights = parse_rights(rights)?;
            let id = match crate::pax::number(number.unwrap_or(name)) {
                _ if name.is_empty() => Some(NOBODY_NAMED),
                Some(id) => Some(u32::try_from(id).ok()?),
                None => self.look_up(tag, name),
            };
            match id {
                Some(id) => _ = entries.insert((tag, id), rights),
                None => unknown.push(name.to_vec()),
            }
        }
        for (tag, shift) in [(OWNER, 6), (OWNING_GROUP, 3), (OTHERS, 0)] {
            entries
                .entry((tag, NOBODY_NAMED))
                .or_insert(mode >> shift & 7);
        }
        if entries.len() > 3 {
            entries.entry((MASK, NOBODY_NAMED)).or_insert(mode >> 3 & 7);
        }
        let mut attribute = VERSION.to_vec();
        for ((tag, id), rights) in entries {
            attribute.extend(tag.to_le_bytes());
            attribute.extend(rights.to_le_bytes());
            attribute.extend(id.to_le_bytes());
        }
        Some(Parsed { attribute, unknown })
    }

    fn look_up(&mut self, tag: u16, name: &[u8]) -> Option<u32> {
        if self.ids.len() >= NAMES_REMEMBERED {
            self.ids.clear();
        }
        *self.ids.entry((tag, name.to_vec())).or_insert_with(|| {
            let name = unquote(name);
            let name = OsStr::from_bytes(&name);
            match tag {
                USER => uzers::get_user_by_name(name).map(|user| user.uid()),
                _ => uzers::get_group_by_name(name).map(|group| group.gid()),
            }
        })
    }
}

fn parse_rights(letters: &[u8]) -> Option<u16> {
    letters.iter().try_fold(0, |rights, letter| match letter {
        b'r' => Some(rights | 4),
        b'w' => Some(rights | 2),
        b'x' => Some(rights | 1),
        b'-' => Some(rights),
        _ => None,
    })
}

/// libacl writes `domain users` as `domain\040users`, and doubles a backslash.
fn unquote(mut quoted: &[u8]) -> Vec<u8> {
    let mut name = Vec::new();
    loop {
        let (byte, rest) = match quoted {
            [] => return name,
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest),
            [b'\\', byte @ b'\\', rest @ ..] | [byte, rest @ ..] => (*byte, rest),
        };
        name.push(byte);
        quoted = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_programs_text_gives_the_same_acl() {
        let expected =
            "user::rw-\nuser:0:r--\nuser:77:rwx\ngroup::---\ngroup:5:-w-\nmask::rw-\nother::r--\n";
        for text in [
            expected,
            "user::rw-\nuser:root:r--\nuser:77:rwx\t#effective:rw-\ngroup::---\ngroup:5:-w-\n\
             mask::rw-\nother::r--\n",
            "user::rw-,group::---,other::r--,user:root:rwx:77,user:0:r--,group:elsewhere:-w-:5,mask::rw-",
            "default:u:0:r,default:u:77:rwx,default:g:5:w,default:g::-,default:other:r",
        ] {
            let parsed = Parser::default().parse(text.as_bytes(), 0o664).unwrap();
            assert_eq!(to_text(&parsed.attribute).unwrap(), expected, "{text}");
        }
        assert!(Parser::default().parse(b"user::rwz", 0).is_none());
        assert_eq!(unquote(br"a\040b\\c"), br"a b\c");
    }

    #[test]
    fn an_unknown_name_does_not_give_the_masks_rights_to_the_group() {
        let text = b"user::rw-,user:nobody-has-this-name:rw-,group::---,mask::rw-,other::---";
        let parsed = Parser::default().parse(text, 0o660).unwrap();
        assert_eq!(
            to_text(&parsed.attribute).unwrap(),
            "user::rw-\ngroup::---\nmask::rw-\nother::---\n"
        );
        assert_eq!(parsed.unknown, [b"nobody-has-this-name"]);
    }
}

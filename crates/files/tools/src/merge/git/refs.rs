//! Keeping a branch's commits in a repository that the target has worked in too.

use std::collections::BTreeMap;

use annal_branch::{Blueprint, Data, Editor, NewStream};
use annal_fs::Kind;
use annal_history::{Delta, walk_tree};
use annal_rows::acl::{SEARCH, WRITE};
use annal_rows::{Ino, Inode, Name, Result, Side, View, path};

use crate::merge::Merge;

const MAX_PACKED_BYTES: u64 = 64 << 20;
const MAX_LOOSE_BYTES: u64 = 128;

/// From a ref's whole name to its object.
type Refs = BTreeMap<String, String>;

/// Refs that the target is to get.
pub struct Rescue {
    /// The target's `.git`, or a submodule's folder in it.
    pub repository: Side,
    /// Such as `refs/annal/fix`.
    pub folder: String,
    refs: Refs,
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_forbidden(letter: char) -> bool {
    letter.is_control() || " ~^:?*[\\".contains(letter)
}

/// As `git check-ref-format` has it.
fn is_ref_name(name: &str) -> bool {
    let is_part = |part: &str| {
        (1..=annal_fs::MAX_NAME_BYTES).contains(&part.len())
            && !part.starts_with('.')
            && !part.ends_with(".lock")
    };
    name.split('/').all(is_part)
        && !name.contains(is_forbidden)
        && !name.contains("..")
        && !name.contains("@{")
        && !name.ends_with('.')
}

impl Merge<'_> {
    /// A `HEAD` counts if it is on no branch.
    fn refs_in(&self, view: &View, repository: &Side) -> Result<Refs> {
        let find = |name: &[u8]| Side::find(view, &Name::new(repository.ino, name));
        let read = |side: &Side, limit| -> Result<String> {
            let text = self.db.read_text((view, side), limit)?;
            Ok(String::from_utf8_lossy(&text.unwrap_or_default()).into())
        };
        let mut refs = Refs::new();
        if let Some(packed) = find(b"packed-refs")? {
            let text = read(&packed, MAX_PACKED_BYTES)?;
            let lines = text.lines().filter_map(|line| line.split_once(' '));
            refs.extend(lines.map(|(hash, name)| (name.into(), hash.into())));
        }
        for top in ["HEAD", "refs", "worktrees"] {
            let Some(side) = find(top.as_bytes())? else {
                continue;
            };
            walk_tree(self.db, view, side, &mut |delta: &Delta| {
                let name = format!("{top}{}", String::from_utf8_lossy(&delta.path));
                let counts = top != "worktrees" || name.ends_with("/HEAD");
                if let Some(file) = delta.new.as_ref().filter(|new| counts && !new.is_folder()) {
                    refs.insert(name, read(file, MAX_LOOSE_BYTES)?.trim().into());
                }
                Ok(true)
            })?;
        }
        // The ref has only the newest stash.
        let stashes = [&b"logs"[..], b"refs", b"stash"].into_iter().try_fold(
            Some(repository.clone()),
            |folder, name| {
                folder.filter(Side::is_folder).map_or(Ok(None), |folder| {
                    Side::find(view, &Name::new(folder.ino, name))
                })
            },
        )?;
        let log = stashes.map_or(Ok(String::new()), |log| read(&log, MAX_PACKED_BYTES))?;
        for hash in log.lines().filter_map(|line| line.split(' ').nth(1)) {
            refs.insert(format!("stashes/{hash}"), hash.into());
        }
        refs.retain(|name, hash| is_hash(hash) && is_ref_name(name));
        Ok(refs)
    }

    /// For the refs that the branch has moved, if the target has them nowhere. Those of an earlier
    /// merge are never replaced, since their commits would then be dropped.
    pub(super) fn plan_rescue(
        &self,
        delta: &Delta,
        repository: Side,
        branch: &str,
    ) -> Result<Option<Rescue>> {
        let read = |view, side: Option<&Side>| {
            side.map_or(Ok(Refs::new()), |side| self.refs_in(view, side))
        };
        let old = read(&self.base, delta.old.as_ref())?;
        let ours = read(&self.ours, Some(&repository))?;
        let mut moved = read(&self.theirs, delta.new.as_ref())?;
        moved.retain(|name, hash| old.get(name) != Some(hash) && ours.get(name) != Some(hash));
        let label = if is_ref_name(branch) {
            branch.into()
        } else {
            branch.replace(|letter: char| !letter.is_alphanumeric(), "-")
        };
        for number in 1.. {
            let folder = match number {
                1 => format!("refs/annal/{label}"),
                _ => format!("refs/annal/{label}-{number}"),
            };
            let below =
                |name: &str| format!("{folder}/{}", name.strip_prefix("refs/").unwrap_or(name));
            let refs: Refs = moved
                .iter()
                .map(|(name, hash)| (below(name), hash.clone()))
                .collect();
            if refs.iter().all(|(name, hash)| ours.get(name) == Some(hash)) {
                break;
            } else if !ours
                .keys()
                .any(|name| path::below(name.as_bytes(), folder.as_bytes()).is_some())
            {
                return Ok(Some(Rescue {
                    repository,
                    folder,
                    refs,
                }));
            }
        }
        Ok(None)
    }

    pub(in crate::merge) fn rescue(&self, editor: &mut Editor, rescue: &Rescue) -> Result<()> {
        let like = &rescue.repository.inode;
        for (path, hash) in &rescue.refs {
            let (folders, last) = path.rsplit_once('/').expect("it is in a folder");
            let mut folder = rescue.repository.ino;
            for name in folders.split('/') {
                let name = Name::new(folder, name.as_bytes());
                folder = match editor.view.entry(folder, &name.name)? {
                    Some(entry) if entry.kind == Kind::Folder => entry.ino,
                    _ => self.make(editor, &name, like, None)?,
                };
            }
            let name = Name::new(folder, last.as_bytes());
            self.make(editor, &name, like, Some(format!("{hash}\n").as_bytes()))?;
        }
        Ok(())
    }

    /// Makes a file, or without content a folder.
    fn make(
        &self,
        editor: &mut Editor,
        name: &Name,
        like: &Inode,
        content: Option<&[u8]>,
    ) -> Result<Ino> {
        if editor.view.entry(name.folder, &name.name)?.is_some() {
            return Err(annal_rows::declined(
                format!(
                    "{} is in the way of the branch's refs",
                    path::show(&editor.view.path_to(name)?)
                ),
                "remove it, or leave .git out with --exclude",
            ));
        }
        if let Some(caller) = self.caller
            && self.ours.linked_inode(name.folder)?.is_some()
        {
            self.ours
                .require_reach(caller, name.folder, WRITE | SEARCH)?;
        }
        let (kind, mode) = match content {
            Some(_) => (Kind::File, like.mode & 0o666),
            None => (Kind::Folder, like.mode),
        };
        let mut blueprint = Blueprint {
            inode: Inode {
                uid: like.uid,
                gid: like.gid,
                ..Inode::new(kind, mode, editor.now())
            },
            xattrs: Vec::new(),
            data: Data::Unchanged,
        };
        let mut stream = NewStream::new(self.db, content.map_or(0, <[u8]>::len) as u64);
        if let Some(content) = content {
            stream.append(0, content)?;
            blueprint.inode.size = content.len() as u64;
            blueprint.data = stream.fill(&mut blueprint.inode);
        }
        let ino = editor.new_ino()?;
        editor.create(Some(name), ino, &blueprint).map(|()| ino)
    }
}

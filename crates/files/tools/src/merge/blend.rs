//! Merging one file: its content and each of its attributes, three ways.

use std::collections::{BTreeMap, BTreeSet};

use annal_branch::{Blueprint, Data, Editor, NewStream};
use annal_fs::Kind;
use annal_history::MAX_TEXT_BYTES;
use annal_rows::{Ino, Inode, Name, ROOT, Result, Rule, Side};
use similar::{MergeResolution, TextMerge};

use super::{Merge, Prefer};

/// What an inode is to be made of. Without `ours`, it is a copy of theirs.
#[derive(Clone)]
pub(super) struct Recipe {
    pub base: Option<Side>,
    pub ours: Option<Side>,
    pub theirs: Side,
}

pub(super) struct Blend {
    blueprint: Blueprint,
    /// Content that neither side has.
    text: Option<Vec<u8>>,
    /// Access rules other than those that it would have by itself.
    rules: Option<Vec<Rule>>,
    has_our_content: bool,
    pub differs_from_ours: bool,
    /// Whether both sides have made one change to its content, perhaps among others.
    pub has_same_change: bool,
    /// What both sides changed, differently.
    pub conflicts: Vec<&'static str>,
    /// The first of the lines that conflict, between markers.
    pub excerpt: Vec<u8>,
}

const MAX_EXCERPT_BYTES: usize = 4096;

/// Both sides of a conflict, as git writes them.
fn between_markers([ours, theirs]: [&[u8]; 2]) -> Vec<u8> {
    let has_crlf = [ours, theirs].iter().any(|lines| lines.ends_with(b"\r\n"));
    let ending: &[u8] = if has_crlf { b"\r\n" } else { b"\n" };
    let mut text = Vec::new();
    for part in [b"<<<<<<< ours", ours, b"=======", theirs, b">>>>>>> theirs"] {
        text.extend(part);
        if !part.is_empty() && !part.ends_with(b"\n") {
            text.extend(ending);
        }
    }
    text
}

impl Merge<'_> {
    fn keeps_both(&self) -> bool {
        self.is_reconnection() && self.prefer == Some(Prefer::Ours)
    }

    fn pick<T: PartialEq>(
        &self,
        what: &'static str,
        (base, ours, theirs): (Option<T>, T, T),
        conflicts: &mut Vec<&'static str>,
    ) -> T {
        if ours == theirs || base.as_ref() == Some(&theirs) {
            return ours;
        } else if base.as_ref() == Some(&ours) {
            return theirs;
        }
        let loses_data = matches!(what, "content" | "extended attributes");
        if self.prefer.is_none() || (self.keeps_both() && loses_data) {
            conflicts.push(what);
        }
        if self.prefer == Some(Prefer::Theirs) {
            theirs
        } else {
            ours
        }
    }

    pub(super) fn blend(&self, recipe: &Recipe) -> Result<Blend> {
        let prefer = match &recipe.ours {
            Some(ours) if ours.ino != ROOT => {
                self.winner_at(&self.theirs.path_to(&recipe.theirs.name)?)
            }
            _ => self.prefer,
        };
        Merge {
            prefer,
            ..self.clone()
        }
        .blend_as_preferred(recipe)
    }

    fn blend_as_preferred(&self, Recipe { base, ours, theirs }: &Recipe) -> Result<Blend> {
        let db = self.db;
        let their_side = (&self.theirs, theirs);
        let mut blueprint = Blueprint::of(db, &self.theirs, theirs)?;
        let their_rules = self.theirs.rules(theirs.ino)?;
        let Some(ours) = ours else {
            // What is brought back keeps the rules that it has been given since.
            let is_unruled = self.ours.rules(theirs.ino)?.is_empty();
            let rules = Some(their_rules).filter(|rules| is_unruled && !rules.is_empty());
            return Ok(Blend {
                blueprint,
                text: None,
                rules,
                has_our_content: false,
                differs_from_ours: true,
                has_same_change: false,
                conflicts: Vec::new(),
                excerpt: Vec::new(),
            });
        };
        let our_side = (&self.ours, ours);
        let base_side = base.as_ref().map(|base| (&self.base, base));
        let mut conflicts = Vec::new();
        let is_base = |side| base_side.map_or(Ok(false), |base| db.has_same_content(base, side));
        let mut text = None;
        let mut excerpt = Vec::new();
        let is_changed = !is_base(their_side)?;
        let mut has_our_content = !is_changed || db.has_same_content(our_side, their_side)?;
        let mut has_same_change = is_changed && has_our_content && !theirs.is_folder();
        let is_unedited =
            || base_side.map_or(Ok(false), |base| self.means_the_same(base, our_side));
        if !has_our_content && !is_unedited()? {
            let read = |side| db.read_text(side, MAX_TEXT_BYTES);
            match (
                base_side.map_or(Ok(None), read)?,
                read(our_side)?,
                read(their_side)?,
            ) {
                (Some(base), Some(ours), Some(theirs)) => {
                    let lines = TextMerge::from_lines(&base[..], &ours[..], &theirs[..]);
                    has_same_change = lines
                        .regions()
                        .iter()
                        .any(|region| region.resolution() == MergeResolution::Both);
                    let merged = self.merge_lines(&lines, &mut excerpt);
                    if !excerpt.is_empty() && !self.writes_markers {
                        conflicts.push("lines");
                    }
                    text = Some(merged).filter(|text| *text != ours);
                    has_our_content = text.is_none();
                }
                _ => has_our_content = self.pick("content", (None, true, false), &mut conflicts),
            }
        }
        if has_our_content {
            let xattrs = blueprint.xattrs;
            let own = Blueprint::of(db, &self.ours, ours)?;
            blueprint = Blueprint { xattrs, ..own };
        }

        let inodes = (
            base.as_ref().map(|base| &base.inode),
            &ours.inode,
            &theirs.inode,
        );
        let field = |of: fn(&Inode) -> u32| (inodes.0.map(of), of(inodes.1), of(inodes.2));
        let inode = &mut blueprint.inode;
        inode.mode = self.pick("mode", field(|inode| inode.mode.into()), &mut conflicts) as u16;
        inode.uid = self.pick("owner", field(|inode| inode.uid), &mut conflicts);
        inode.gid = self.pick("group", field(|inode| inode.gid), &mut conflicts);
        let is_folder = inode.kind == Kind::Folder;
        let times = (
            inodes.0.map(|base| base.modified),
            inodes.1.modified,
            inodes.2.modified,
        );
        inode.modified = match times {
            _ if text.is_some() => db.now(),
            // `make` and its like must see new content as new, and the same content as no older
            // than it was.
            (_, ours, _) if !self.keeps_times && !is_folder && has_our_content => ours,
            _ if !self.keeps_times && !is_folder => db.now(),
            (_, _, theirs) if !is_folder && !has_our_content => theirs,
            (base, ours, theirs) if base == Some(ours) => theirs,
            (base, ours, theirs) if base == Some(theirs) => ours,
            (_, ours, theirs) => ours.max(theirs),
        };
        inode.origin = 0;

        let map = |side| db.xattrs(side).map(BTreeMap::from_iter);
        let old = base_side.map_or(Ok(BTreeMap::new()), map)?;
        let own = map(our_side)?;
        let other = map(their_side)?;
        let names: BTreeSet<&Vec<u8>> = own.keys().chain(other.keys()).collect();
        let mut merged = |name: &Vec<u8>| {
            let value = self.pick(
                "extended attributes",
                (Some(old.get(name)), own.get(name), other.get(name)),
                &mut conflicts,
            )?;
            Some((name.clone(), value.clone()))
        };
        blueprint.xattrs = names.into_iter().filter_map(&mut merged).collect();
        conflicts.dedup();

        let our_rules = self.ours.rules(ours.ino)?;
        let mut rules = None;
        if !self.is_undo && self.caller.is_none() {
            let base_rules = base
                .as_ref()
                .map_or(Ok(Vec::new()), |base| self.base.rules(base.ino))?;
            let picked = self.pick(
                "access rules",
                (Some(&base_rules), &our_rules, &their_rules),
                &mut conflicts,
            );
            rules = (*picked != our_rules).then(|| picked.clone());
        }

        let fields = |inode: &Inode| {
            (
                inode.mode,
                inode.uid,
                inode.gid,
                (inode.kind != Kind::Folder).then_some(inode.modified),
            )
        };
        let differs_from_ours = !has_our_content
            || rules.is_some()
            || fields(&blueprint.inode) != fields(&ours.inode)
            || !own.into_iter().eq(blueprint.xattrs.iter().cloned());
        Ok(Blend {
            blueprint,
            text,
            rules,
            has_our_content,
            differs_from_ours,
            has_same_change,
            conflicts,
            excerpt,
        })
    }

    /// A preference settles only the lines that conflict. Without one, they go in `excerpt` too.
    fn merge_lines(&self, merge: &TextMerge<[u8]>, excerpt: &mut Vec<u8>) -> Vec<u8> {
        let mut text = Vec::new();
        for region in merge.regions() {
            let own = region.ours_range().filter_map(|line| merge.ours_line(line));
            let other = region
                .theirs_range()
                .filter_map(|line| merge.theirs_line(line));
            match (
                region.resolution(),
                self.prefer.filter(|_| !self.keeps_both()),
            ) {
                (MergeResolution::Conflict, None) => {
                    let sides = [
                        own.collect::<Vec<_>>().concat(),
                        other.collect::<Vec<_>>().concat(),
                    ];
                    let marked = between_markers([&sides[0], &sides[1]]);
                    let place = format!("line {}:\n", region.ours_range().start + 1);
                    let room = MAX_EXCERPT_BYTES - excerpt.len();
                    excerpt.extend(place.as_bytes().iter().chain(&marked).take(room));
                    text.extend(marked);
                }
                (MergeResolution::Theirs, _)
                | (MergeResolution::Conflict, Some(Prefer::Theirs)) => text.extend(other.flatten()),
                _ => text.extend(own.flatten()),
            }
        }
        text
    }

    /// Makes the inode under `new_name`, or without one updates it. The result is worked out a
    /// second time here, so that a plan holds no content.
    pub(super) fn cook(
        &self,
        editor: &mut Editor,
        ino: Ino,
        new_name: Option<&Name>,
        recipe: &Recipe,
    ) -> Result<()> {
        let Blend {
            mut blueprint,
            text,
            rules,
            has_our_content,
            ..
        } = self.blend(recipe)?;
        let mut stream = NewStream::new(self.db, text.as_ref().map_or(0, Vec::len) as u64);
        if let Some(text) = text {
            stream.append(0, &text)?;
            blueprint.inode.size = text.len() as u64;
            blueprint.data = stream.fill(&mut blueprint.inode);
        } else if has_our_content && new_name.is_none() {
            blueprint.data = Data::Unchanged;
        }
        self.disarm(&mut blueprint);
        match new_name {
            Some(_) => editor.create(new_name, ino, &blueprint)?,
            None => editor.update(ino, &blueprint)?,
        }
        match rules {
            Some(rules) => editor.set_rules(ino, &rules),
            None => Ok(()),
        }
    }
}

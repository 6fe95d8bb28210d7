//! A folder that git takes for a repository, although it is not named `.git`.
//!
//! git run in such a folder obeys its configuration, and that can name a work tree. It also falls back
//! on the folder around a `.git` that has been damaged.

use annal_fs::Kind;
use annal_history::Delta;
use annal_rows::{Ino, Name, ROOT, Result, Seen, Side, View};

use super::{RUNS_CODE, layout};
use crate::merge::Merge;
use crate::merge::changes::{Choice, Gatherer};

impl Merge<'_> {
    fn has_either(&self, folder: Ino, name: &[u8]) -> Result<bool> {
        Ok(self.in_either(folder, name)?.iter().any(Option::is_some))
    }

    fn may_be_repository(&self, folder: Ino) -> Result<bool> {
        let has = |name: &[u8]| self.has_either(folder, name);
        Ok(has(b"HEAD")? && (has(b"commondir")? || (has(b"objects")? && has(b"refs")?)))
    }

    fn is_hook(&self, view: &View, name: &Name) -> Result<bool> {
        let folder = view.named_inode(name.folder)?.home;
        Ok(folder.name == b"hooks"
            && !name.name.ends_with(b".sample")
            && self.may_be_repository(folder.folder)?)
    }

    /// Whether git would run what a file of one side says, or find what to run by it.
    pub(in crate::merge) fn is_obeyed(&self, view: &View, name: &Name) -> Result<bool> {
        let is_setting = matches!(&name.name[..], b"config" | b"commondir");
        Ok(layout::is_own(&view.path_to(name)?)
            || (is_setting && self.may_be_repository(name.folder)?)
            || self.is_hook(view, name)?)
    }
}

impl Gatherer<'_> {
    /// For what a merge would take, outside any `.git`.
    pub(in crate::merge) fn choose_beside_git(&self, delta: &Delta) -> Result<Choice> {
        let Some(new) = delta.new.as_ref().filter(|new| new.ino != ROOT) else {
            return Ok(Choice::Take);
        };
        let folder = new.name.folder;
        let runs_code = match &new.name.name[..] {
            b"config" => {
                self.merge.may_be_repository(folder)?
                    && !self.is_harmless((&self.merge.theirs, new))?
            }
            b"commondir" => self.merge.has_either(folder, b"HEAD")?,
            b"hooks" => {
                (!new.is_folder() || delta.moved_from.is_some())
                    && self.merge.may_be_repository(folder)?
            }
            // An earlier merge may have brought the rest.
            b"HEAD" | b"objects" | b"refs" => self.would_arm(new)?,
            _ => false,
        };
        Ok(
            if runs_code || self.merge.is_hook(&self.merge.theirs, &new.name)? {
                Choice::Skip(RUNS_CODE)
            } else {
                Choice::Take
            },
        )
    }

    /// One with another name could be changed through that.
    fn is_harmless(&self, config: Seen) -> Result<bool> {
        let inode = &config.1.inode;
        if inode.kind != Kind::File || inode.has_other_names() {
            return Ok(false);
        }
        let text = self.merge.settings_in(config)?;
        Ok(text.is_some_and(|text| layout::is_harmless_config(&text)))
    }

    /// Whether it would make a repository around settings or hooks that the target has.
    fn would_arm(&self, new: &Side) -> Result<bool> {
        let folder = new.name.folder;
        let on_target = |name: &[u8]| self.merge.in_either(folder, name).map(|[ours, _]| ours);
        if !self.merge.may_be_repository(folder)? || on_target(&new.name.name)?.is_some() {
            return Ok(false);
        }
        if let Some(config) = on_target(b"config")?
            && !self.is_harmless((&self.merge.ours, &config))?
        {
            return Ok(true);
        }
        Ok(on_target(b"hooks")?.is_some() || on_target(b"commondir")?.is_some())
    }
}

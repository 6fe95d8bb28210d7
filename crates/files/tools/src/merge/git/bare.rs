//! A folder that git takes for a repository, although it is not named `.git`.
//!
//! git run in such a folder obeys its configuration, and that can name a work tree. It also falls back
//! on the folder around a `.git` that has been damaged.

use annal_fs::Kind;
use annal_history::Delta;
use annal_rows::{Ino, Result, Seen, Side, path};

use super::{RUNS_CODE, layout};
use crate::merge::changes::{Choice, Gatherer};

impl Gatherer<'_> {
    /// For what a merge would take, outside any `.git`.
    pub(in crate::merge) fn choose_beside_git(&self, delta: &Delta) -> Result<Choice> {
        let Some(new) = &delta.new else {
            return Ok(Choice::Take);
        };
        let folder = new.name.folder;
        let runs_code = match &new.name.name[..] {
            b"config" => {
                self.may_be_repository(folder)? && !self.is_harmless((&self.merge.theirs, new))?
            }
            b"commondir" => self.has_either(folder, b"HEAD")?,
            b"hooks" => {
                (!new.is_folder() || delta.moved_from.is_some())
                    && self.may_be_repository(folder)?
            }
            // An earlier merge may have brought the rest.
            b"HEAD" | b"objects" | b"refs" => self.would_arm(new)?,
            _ => false,
        };
        Ok(if runs_code || self.is_hook(delta, new)? {
            Choice::Skip(RUNS_CODE)
        } else {
            Choice::Take
        })
    }

    fn has_either(&self, folder: Ino, name: &[u8]) -> Result<bool> {
        Ok(self.in_either(folder, name)?.iter().any(Option::is_some))
    }

    fn may_be_repository(&self, folder: Ino) -> Result<bool> {
        let has = |name: &[u8]| self.has_either(folder, name);
        Ok(has(b"HEAD")? && (has(b"commondir")? || (has(b"objects")? && has(b"refs")?)))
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
        let on_target = |name: &[u8]| self.in_either(folder, name).map(|[ours, _]| ours);
        if !self.may_be_repository(folder)? || on_target(&new.name.name)?.is_some() {
            return Ok(false);
        }
        if let Some(config) = on_target(b"config")?
            && !self.is_harmless((&self.merge.ours, &config))?
        {
            return Ok(true);
        }
        Ok(on_target(b"hooks")?.is_some() || on_target(b"commondir")?.is_some())
    }

    fn is_hook(&self, delta: &Delta, new: &Side) -> Result<bool> {
        let is_in_hooks = path::names(&delta.path).nth_back(1) == Some(b"hooks");
        if !is_in_hooks || new.name.name.ends_with(b".sample") {
            return Ok(false);
        }
        self.may_be_repository(self.merge.theirs.named_inode(new.name.folder)?.home.folder)
    }
}

//! Turning a folder's history off: by a command, by its name, or by a `CACHEDIR.TAG`.

use annal_fs::Kind;
use annal_rows::{Change, Database, Ino, Name, ROOT, Reading, Result, Scope, View};

use crate::Writer;

const TAG: &[u8] = b"CACHEDIR.TAG";
const SIGNATURE: &[u8] = b"Signature: 8a477f597d28d172789f06886806bc55";
/// A tag that turns up in an older folder must not end the history of what was there before it.
const NEW_FOR_NANOS: i128 = 60_000_000_000;

/// Whether a rule says that a folder with this name keeps no history.
pub(crate) fn matches_off_glob(db: &Database, view: &View, name: &Name) -> Result<bool> {
    let catalog = db.catalog();
    let matching = catalog
        .off_globs
        .iter()
        .filter(|(_, glob)| glob.is_match(&name.name));
    let ruled: Vec<Ino> = matching.map(|(folder, _)| *folder).collect();
    drop(catalog);
    Ok(!ruled.is_empty()
        && view
            .ancestry(name.folder)?
            .iter()
            .any(|(ino, _)| ruled.contains(ino)))
}

impl Writer<'_> {
    pub fn set_history(&mut self, user: u32, folder: Ino, off: bool) -> Result<()> {
        self.switch_history(user, Scope::Alone, folder, off)
    }

    fn switch_history(&mut self, user: u32, scope: Scope, folder: Ino, off: bool) -> Result<()> {
        self.transact(user, scope, |transaction| {
            let mut inode = transaction.folder(folder)?;
            if inode.history_off.is_some() != off {
                transaction.mark_history(folder, &mut inode, off);
                transaction.put_inode(folder, &inode);
                transaction.changes.push(Change::Attributes(folder));
            }
            Ok(())
        })?;
        self.state.off_folders.clear();
        Ok(())
    }

    /// For after a file has been saved under a name, or anything has been renamed to it. A failure
    /// only keeps history.
    pub(crate) fn heed_name(&mut self, ino: Ino, kind: Kind, name: &Name) {
        let folder = match kind {
            Kind::Folder if matches_off_glob(self.db, self.view, name) == Ok(true) => ino,
            Kind::File
                if name.name == TAG
                    && name.folder != ROOT
                    && self.is_fresh_tag(ino, name.folder) == Ok(true) =>
            {
                name.folder
            }
            _ => return,
        };
        // A replica sends its history, so it needs all of it. Its server heeds the name.
        if self.db.catalog().replication.origin.is_some() {
            return;
        }
        let _ = self
            .view
            .inode(ino)
            .and_then(|inode| self.switch_history(inode.uid, Scope::Upkeep, folder, true));
    }

    fn is_fresh_tag(&self, ino: Ino, folder: Ino) -> Result<bool> {
        let age = i128::from(self.db.next_time()) - self.view.inode(folder)?.born.as_nanos();
        let mut start = [0; SIGNATURE.len()];
        if (0..NEW_FOR_NANOS).contains(&age) {
            Reading::plan(self.view, ino, 0, start.len() as u64, usize::MAX)?
                .read(&self.db.engine.content, &mut start)?;
        }
        Ok(start == SIGNATURE)
    }
}

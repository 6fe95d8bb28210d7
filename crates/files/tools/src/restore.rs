//! Putting a file or a tree back.

use annal_fs::Caller;
use annal_history::{Namespace, Notes};
use annal_rows::{Result, declined, path};

use crate::graft::Graft;
use crate::{Excludes, Outcome, Selection, Tools};

impl Tools<'_> {
    /// Refuses a destination whose folder does not exist, which is likely to be a path outside the
    /// volume.
    pub fn require_folder_of(&self, caller: &Caller, destination: &[u8]) -> Result<()> {
        let Some((folder, _)) = path::split(destination) else {
            return Ok(());
        };
        if self.names.find_subject(caller, folder)?.is_some() {
            return Ok(());
        }
        Err(declined(
            format!(
                "the volume has no folder {}, and with --volume the destination is inside the \
                 volume",
                path::show(folder)
            ),
            "to get files out of it, use `annal --volume VOLUME export PATH --to FOLDER`",
        ))
    }

    /// Makes a path of this branch what `source` is, which may be seen through another mount.
    /// Without a destination, that is the source's own path.
    pub fn restore(
        &self,
        caller: &Caller,
        source: (&Namespace, &[u8]),
        destination: Option<&[u8]>,
        selection: &Selection,
        notes: Notes,
    ) -> Result<Outcome> {
        let _no_forgetting = self.db().erasing.read();
        let excludes = Excludes::new(&selection.exclude)?;
        let subject = source.0.subject(caller, source.1)?;
        match destination {
            None if subject.window.is_none() => {
                return Err(declined(
                    "it names no moment",
                    "add one, as in report.txt@@prev or .@@yesterday",
                ));
            }
            None => {}
            Some(destination) => {
                self.names.require_present(destination)?;
                let there = self.names.find_subject(caller, destination)?;
                if there.is_some_and(|there| there.root.is_folder() != subject.root.is_folder()) {
                    let cause = format!(
                        "{} exists, and only one of the two is a folder",
                        path::show(destination)
                    );
                    return Err(declined(
                        cause,
                        "give the whole path that the restored one is to have",
                    ));
                }
            }
        }
        let graft = Graft {
            caller,
            source: (&subject.view, &subject.root),
            subject: Some(&subject),
            destination: destination.unwrap_or(&subject.path),
            excludes: &excludes,
            guards_unkept: false,
        };
        self.graft(&graft, selection, notes)
    }
}

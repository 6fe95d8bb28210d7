//! Which save wrote each line of a file.

use annal_fs::{Caller, Errno};
use annal_rows::{Result, declined, require_wanted, unless};
use serde::{Deserialize, Serialize};

use super::diff::{compare_lines, lines};
use crate::{MAX_TEXT_BYTES, Namespace, Subject, VersionInfo};

#[derive(Serialize, Deserialize)]
pub struct BlamedLine {
    /// From 1.
    pub number: u64,
    /// Without its line ending.
    pub text: Vec<u8>,
    /// The oldest from which on the line has been there, among those that the caller can read.
    pub version: VersionInfo,
}

impl Namespace {
    pub fn blame(
        &self,
        caller: &Caller,
        path: &[u8],
        accept: &mut dyn FnMut(BlamedLine) -> bool,
    ) -> Result<()> {
        self.history.settle_all()?;
        let file = self.subject(caller, path)?;
        if file.root.is_folder() {
            return Err(declined(
                "it is a folder",
                "name a file; `annal log` lists what was done in a folder",
            ));
        }
        let text = self.text_of(caller, &file)?.ok_or_else(|| {
            let cause = format!(
                "it is not a text file of up to {} MiB",
                MAX_TEXT_BYTES >> 20
            );
            declined(cause, "`annal log` lists its versions")
        })?;
        let versions = self.versions(caller, path)?;

        let mut blamed: Vec<Option<&VersionInfo>> = vec![None; lines(&text).len()];
        // For each line of the last text that was looked at, the line of the file that it becomes.
        let mut becomes: Vec<Option<usize>> = (0..blamed.len()).map(Some).collect();
        let mut later = text.clone();
        for version in versions.iter().rev() {
            require_wanted()?;
            if becomes.iter().all(Option::is_none) {
                break;
            }
            let opened = self.subject(caller, &self.path_of_version(version)?);
            let Some(then) = unless(Errno::NOENT, unless(Errno::ACCESS, opened))?.flatten() else {
                continue;
            };
            if then.root.inode.written > file.view.until() {
                continue;
            }
            let Some(earlier) = unless(Errno::ACCESS, self.text_of(caller, &then))?.flatten()
            else {
                break;
            };
            // What no version has yet is put down to the newest.
            for line in blamed.iter_mut().filter(|line| line.is_none()) {
                *line = Some(version);
            }
            becomes = carry_back(&earlier, &later, &becomes);
            for line in becomes.iter().flatten() {
                blamed[*line] = Some(version);
            }
            later = earlier;
        }

        for ((number, line), version) in (1..).zip(lines(&text)).zip(blamed) {
            let line = line.strip_suffix(b"\n").unwrap_or(line);
            let line = BlamedLine {
                number,
                text: line.strip_suffix(b"\r").unwrap_or(line).to_vec(),
                version: version.ok_or(Errno::ACCESS)?.clone(),
            };
            if !accept(line) {
                break;
            }
        }
        Ok(())
    }

    fn text_of(&self, caller: &Caller, file: &Subject) -> Result<Option<Vec<u8>>> {
        file.require_readable(caller, file.root.ino, &file.root.inode)?;
        self.db.read_text((&file.view, &file.root), MAX_TEXT_BYTES)
    }
}

/// Gives each line of the earlier text the mark of the later one that it is, if any. A line is the
/// same whatever it ends with.
fn carry_back(earlier: &[u8], later: &[u8], marks: &[Option<usize>]) -> Vec<Option<usize>> {
    let [earlier, later] = [earlier, later].map(|text| {
        let bare = lines(text)
            .into_iter()
            .map(|line| line.strip_suffix(b"\n").unwrap_or(line));
        bare.map(|line| line.strip_suffix(b"\r").unwrap_or(line))
            .collect::<Vec<_>>()
    });
    let mut carried = vec![None; earlier.len()];
    for step in compare_lines(&earlier, &later).ops() {
        if step.tag() == similar::DiffTag::Equal {
            carried[step.old_range()].copy_from_slice(&marks[step.new_range()]);
        }
    }
    carried
}

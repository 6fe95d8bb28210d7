//! Handing a tree out, member by member.

use std::collections::HashMap;
use std::ops::Range;

use annal_fs::{Caller, Errno, Kind, Member, Seek, Xattrs};
use annal_history::{Delta, Note, Notes, tell, walk_tree};
use annal_rows::{Body, Database, Error, Ino, Result, View, path, unless};

use crate::Tools;

pub struct Exported<'a> {
    pub member: Member,
    pub xattrs: Xattrs,
    pub data: FileData<'a>,
    /// The moment that it is from.
    pub view: &'a View,
}

/// The content of an exported file.
pub struct FileData<'a> {
    db: &'a Database,
    view: &'a View,
    ino: Ino,
    /// What is not a hole.
    pub regions: Vec<Range<u64>>,
}

impl FileData<'_> {
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<usize> {
        self.db.read_at(self.view, self.ino, offset, out)
    }
}

impl Tools<'_> {
    /// Offers a folder and all below it as they are at one moment, or one file under its own name.
    /// `accept` returns whether to go on.
    pub fn export(
        &self,
        caller: &Caller,
        path: &[u8],
        accept: &mut dyn FnMut(Exported) -> Result<bool>,
        notes: Notes,
    ) -> Result<()> {
        let db = self.db();
        let no_forgetting = db.erasing.read();
        let subject = self.names.subject(caller, path)?;
        let mut first_names = HashMap::new();
        let _reading = db.readers.add(&subject.view, subject.root.ino);
        drop(no_forgetting);
        if subject.root.is_folder() {
            db.engine.start_mirroring();
        }
        let own_name = path::split(&subject.path)
            .filter(|_| !subject.root.is_folder())
            .map(|(_, name)| path::join(b"", name));
        walk_tree(
            db,
            &subject.view,
            subject.root.clone(),
            &mut |delta: &Delta| {
                let side = delta.new.as_ref().expect("it is one tree");
                let path = own_name.clone().unwrap_or(delta.path.clone());
                let view = &subject.view;
                let ino = side.ino;
                let inode = &side.inode;
                let allowed = subject.require_readable(caller, ino, inode);
                if delta.path.is_empty() {
                    allowed.and(if subject.lacks(side) {
                        Err(Errno::NODATA.into())
                    } else {
                        Ok(())
                    })?;
                } else if unless(Errno::ACCESS, allowed)?.is_none() {
                    return tell(
                        notes,
                        Note::Unreadable {
                            path,
                            reason: "permission denied".into(),
                        },
                    )
                    .map(|()| false);
                } else if subject.lacks(side) {
                    return tell(
                        notes,
                        Note::Skipped {
                            path,
                            reason: "its history is off".into(),
                        },
                    )
                    .map(|()| false);
                }
                let first_name = inode.has_other_names().then(|| {
                    first_names
                        .entry(ino)
                        .or_insert_with(|| path.clone())
                        .clone()
                });
                let same_as = first_name.filter(|first| *first != path);
                let mut regions = Vec::<Range<u64>>::new();
                while inode.kind == Kind::File
                    && same_as.is_none()
                    && let Some(start) = db.seek_in(
                        view,
                        ino,
                        regions.last().map_or(0, |last| last.end),
                        Seek::Data,
                    )?
                {
                    regions.push(
                        start
                            ..db.seek_in(view, ino, start, Seek::Hole)?
                                .unwrap_or(inode.size),
                    );
                }
                let member = Member {
                    path,
                    kind: inode.kind,
                    mode: inode.mode,
                    uid: inode.uid,
                    gid: inode.gid,
                    device: inode.device,
                    size: if inode.kind == Kind::File {
                        inode.size
                    } else {
                        0
                    },
                    modified: inode.modified,
                    target: if let (Kind::Symlink, Body::Inline(target)) = (inode.kind, &inode.body)
                    {
                        target.clone()
                    } else {
                        Vec::new()
                    },
                    same_as,
                    unchanged_from: None,
                    stamp: inode.origin,
                };
                let mut xattrs = db.xattrs((view, side))?;
                xattrs.retain(|(name, _)| caller.is_root() || !name.starts_with(b"trusted."));
                let goes_on = accept(Exported {
                    member,
                    xattrs,
                    view,
                    data: FileData {
                        db,
                        view,
                        ino,
                        regions,
                    },
                })?;
                if goes_on {
                    Ok(true)
                } else {
                    Err(Error::Stopped)
                }
            },
        )
    }
}

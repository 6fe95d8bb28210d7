//! Making edits in a large transaction of the replica.

use std::collections::BTreeMap;
use std::sync::Arc;

use annal_branch::{Blueprint, Data, Editor, NewStream};
use annal_fs::{Errno, Kind};
use annal_rows::{
    Body, Database, Entry, Event, INLINE_BYTES, Ino, Inode, Name, Placed, ROOT, Result, View,
};

use crate::messages::{Edit, Node, Source};

/// Edits that do not fit the tree give `ENOENT`, `EEXIST` or `EINVAL`.
pub struct Download<'a, 'e> {
    db: &'a Arc<Database>,
    editor: &'a mut Editor<'e>,
    staged: Option<&'a View>,
    parked: BTreeMap<Name, Entry>,
    file: Option<Arriving<'a>>,
}

/// A file whose content is on its way.
struct Arriving<'a> {
    ino: Ino,
    name: Option<Name>,
    node: Box<Node>,
    stream: NewStream<'a>,
    shared: Vec<Placed>,
    /// Where the last piece ended.
    end: u64,
}

fn blueprint(node: &Node) -> Blueprint {
    let inode = Inode {
        uid: node.is_of_another.into(),
        gid: node.access.group(),
        device: node.device,
        size: node.size.max(node.target.len() as u64),
        accessed: node.modified,
        modified: node.modified,
        body: Body::Inline(node.target.clone()),
        ..Inode::new(node.kind, node.mode & 0o7777, node.born)
    };
    Blueprint {
        inode,
        xattrs: node.xattrs.clone(),
        data: Data::New(Vec::new()),
    }
}

impl<'a, 'e> Download<'a, 'e> {
    pub fn new(
        db: &'a Arc<Database>,
        editor: &'a mut Editor<'e>,
        staged: Option<&'a View>,
    ) -> Self {
        editor.keeps_numbers = true;
        Self {
            db,
            editor,
            staged,
            parked: BTreeMap::new(),
            file: None,
        }
    }

    fn require_free(&self, name: &Name) -> Result<()> {
        annal_rows::check_name(&name.name)?;
        match self.editor.view.entry(name.folder, &name.name)? {
            Some(_) => Err(Errno::EXIST.into()),
            None => Ok(()),
        }
    }

    pub fn apply(&mut self, edit: Edit) -> Result<()> {
        if !matches!(edit, Edit::Data { .. } | Edit::Copy { .. }) {
            self.close_file()?;
        }
        match edit {
            Edit::Clear => self.editor.empty_folder(ROOT),
            Edit::Delete(name) => self.editor.unlink(&name),
            Edit::Park(name) => {
                let entry = self.editor.detach(&name, Event::Moved)?;
                self.parked.insert(name, entry);
                Ok(())
            }
            Edit::Move { from, to } => {
                self.require_free(&to)?;
                let entry = match self.parked.remove(&from) {
                    Some(entry) => entry,
                    None => self.editor.detach(&from, Event::Moved)?,
                };
                self.editor.attach(entry, &from, &to)
            }
            Edit::Link { ino, to } => {
                self.require_free(&to)?;
                self.editor.link(ino, &to)
            }
            Edit::Put {
                ino,
                name,
                node,
                has_content: true,
            } => {
                self.file = Some(Arriving {
                    ino,
                    name,
                    stream: NewStream::new(self.db, node.size),
                    node,
                    shared: Vec::new(),
                    end: 0,
                });
                Ok(())
            }
            Edit::Put {
                ino, name, node, ..
            } => {
                let mut blueprint = blueprint(&node);
                let is_relinked = node.kind == Kind::Symlink
                    && name.is_none()
                    && self.editor.view.inode(ino)?.body != blueprint.inode.body;
                if name.is_none() && !is_relinked {
                    blueprint.data = Data::Unchanged;
                }
                self.put(ino, name.as_ref(), &blueprint)
            }
            Edit::Data { offset, bytes } => self
                .file_at(offset, bytes.len() as u64)?
                .stream
                .append(offset, &bytes),
            Edit::Copy {
                offset,
                bytes,
                source,
                from,
            } => self.copy(offset, bytes, source, from),
        }
    }

    /// The file that is to get the next piece.
    fn file_at(&mut self, offset: u64, bytes: u64) -> Result<&mut Arriving<'a>> {
        let file = self.file.as_mut().ok_or(Errno::INVAL)?;
        let end = offset
            .checked_add(bytes)
            .filter(|end| offset >= file.end && *end <= file.node.size);
        file.end = end.ok_or(Errno::INVAL)?;
        Ok(file)
    }

    fn copy(&mut self, offset: u64, bytes: u64, source: Source, from: u64) -> Result<()> {
        let db = self.db;
        let (view, ino) = match source {
            Source::Old(ino) => (self.editor.before.clone(), ino),
            Source::Staged(ino) => (self.staged.ok_or(Errno::INVAL)?.clone(), ino),
        };
        let inode = view.inode(ino)?;
        let end = from
            .checked_add(bytes)
            .filter(|end| *end <= inode.size)
            .ok_or(Errno::NOENT)?;
        let file = self.file_at(offset, bytes)?;
        let inline_end = match &inode.body {
            Body::Inline(start) => Some(end.min(start.len() as u64)),
            _ => (file.node.size <= INLINE_BYTES).then_some(end),
        };
        if let Some(end) = inline_end {
            let mut small = vec![0; end.saturating_sub(from) as usize];
            db.read_at(&view, ino, from, &mut small)?;
            return file.stream.append(offset, &small);
        }
        let mut done = from;
        while done < end {
            let extents = db.extents_after(&view, ino, &inode, done)?;
            done = extents.last().map_or(end, Placed::end);
            for placed in extents.iter().filter_map(|placed| placed.clip(from, end)) {
                let start = placed.start - from + offset;
                file.shared.push(Placed { start, ..placed });
            }
        }
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        let Some(mut file) = self.file.take() else {
            return Ok(());
        };
        let mut blueprint = blueprint(&file.node);
        file.stream.extents.append(&mut file.shared);
        file.stream.extents.sort_by_key(|placed| placed.start);
        blueprint.data = file.stream.fill(&mut blueprint.inode);
        self.put(file.ino, file.name.as_ref(), &blueprint)
    }

    fn put(&mut self, ino: Ino, name: Option<&Name>, blueprint: &Blueprint) -> Result<()> {
        let Some(name) = name else {
            return self.editor.update(ino, blueprint);
        };
        self.require_free(name)?;
        if self.editor.view.linked_inode(ino)?.is_some() || ino.node().is_past() {
            return Err(Errno::EXIST.into());
        }
        self.editor.create(Some(name), ino, blueprint)
    }

    /// Deletes what is still parked.
    pub fn finish(mut self) -> Result<()> {
        self.close_file()?;
        for (name, entry) in &self.parked {
            if entry.kind == Kind::Folder {
                self.editor.empty_folder(entry.ino)?;
            }
            self.editor.release(entry.ino, name)?;
        }
        Ok(())
    }
}

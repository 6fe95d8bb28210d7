//! The commands that are reading one tree each.
//!
//! An export that sits in a pager may never end, so it must hold up only a `forget` that would
//! erase part of its tree.

use std::sync::{Arc, Weak};
use std::time::Duration;

use annal_env::sync::Mutex;

use crate::{Ino, Result, View, declined};

/// A short command ends within this many pauses.
const PAUSES: usize = 40;
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Readers(Mutex<Vec<Weak<Tree>>>);

/// It counts as being read until this is dropped.
pub struct Tree {
    view: View,
    root: Ino,
}

impl Readers {
    /// Call it with forgetting excluded, which can then be allowed again.
    pub fn add(&self, view: &View, root: Ino) -> Arc<Tree> {
        let tree = Arc::new(Tree {
            view: view.clone(),
            root,
        });
        let mut trees = self.0.lock();
        trees.retain(|tree| tree.strong_count() > 0);
        trees.push(Arc::downgrade(&tree));
        tree
    }

    /// Waits a little for those whose tree has one of these inodes.
    pub fn require_none_with(&self, inodes: &[Ino], env: &annal_env::Env) -> Result<()> {
        let mut in_the_way = Vec::new();
        let trees = self.0.lock().clone();
        for reader in trees {
            if reader
                .upgrade()
                .map_or(Ok(false), |tree| tree.has_any(inodes))?
            {
                in_the_way.push(reader);
            }
        }
        for _ in 0..PAUSES {
            if in_the_way.iter().all(|reader| reader.strong_count() == 0) {
                return Ok(());
            }
            env.sleep(PAUSE);
        }
        Err(declined(
            "an export or a diff is still reading it",
            "let that finish or end it, and try again",
        ))
    }
}

impl Tree {
    fn has_any(&self, inodes: &[Ino]) -> Result<bool> {
        for ino in inodes {
            let Some(inode) = self.view.linked_inode(*ino)? else {
                continue;
            };
            // Any of its names may be in the tree.
            if inode.has_other_names()
                || self
                    .view
                    .ancestry(*ino)?
                    .iter()
                    .any(|(above, _)| *above == self.root)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

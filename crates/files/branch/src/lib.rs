//! One writable tree: its open files, its own lock, and its large transaction.
//!
//! An operation reads rows and builds its transaction under its branch's lock. It shares a lock
//! with other branches only to take a number and publish. One lock for the volume was rejected: a
//! merge on one branch stopped every other.

mod actions;
mod activity;
mod attributes;
mod branches;
mod data;
mod history_off;
mod large;
mod names;
mod open_files;
mod rename;
mod writer;
mod xattr;

pub use activity::{Act, Deed};
pub use branches::{Branch, Branches, Quiesce};
pub use large::{Blueprint, Data, Editor, LAYOUTS_PER_SEQ, NewStream};
pub use writer::Writer;

//! Versioned rows, views of them, transactions and the catalog.
//!
//! Every change is a transaction with a sequence number. A present row holds the number at which it
//! was born. When it is replaced or deleted it moves to the history table, with the number at which
//! it died appended to its key. So the present never steps over the past, and any moment can be
//! read as a whole tree. A copy-on-write tree was rejected: a version for each save would copy a
//! path of nodes for each save.

pub mod acl;
mod actions;
mod catalog;
mod content;
mod database;
mod edits;
mod error;
mod footprint;
mod format1;
mod keys;
mod ledger;
mod numbers;
pub mod path;
mod publish;
mod read;
mod readers;
mod reading;
mod ruins;
mod rules;
mod saves;
mod scan;

mod sweep;
mod tables;
mod timeline;
mod transaction;
mod units;
mod unkept;
mod values;
mod view;
mod watchers;

pub use actions::{Action, ActionId, Attribution, OpenAction};
pub use catalog::{
    Advance, Alarm, Authority, BASE_KEPT_DAYS, Base, BranchInfo, BranchRecord, BranchState,
    Catalog, CatalogEdit, Conflict, Decoy, Discarded, Diverted, Doubt, Extract, Group, HistoryOff,
    Hold, ImportRun, Invitation, JobRecord, Kept, Origin, Pin, Point, Policy, Protection,
    ReplicaId, ReplicaRecord, Retention, Roster, Share, Snapshot, SnapshotInfo, Ticket, TrashId,
    Trashed, User, compile_glob, normal_name, periods_ended,
};
pub use content::{Seen, Side};
pub use database::Database;
pub use edits::{INLINE_BYTES, MAX_TARGET_BYTES, SETGID, check_name, check_xattr_name, xattrs_fit};
pub use error::{Error, Result, damaged, declined, require_wanted, unless, unless_stopped};
pub use keys::{RowKey, Table};
pub use ledger::{Ledger, SessionRecord, Unsaved};
pub use numbers::{BranchId, INO_BITS, Ino, MAIN, NOW, ROOT, Seq};
pub use publish::{Publication, Scope, Stamp};
pub use reading::{Reading, regular, seek};
pub use ruins::Ruin;
pub use rules::{Judge, Rule, STRANGER, Who, deciding, is_confined};
pub use saves::{KeptSave, Reason, SaveMarks, SavedAt};
pub use sweep::Swept;
pub use tables::Tables;
pub use transaction::Transaction;
pub use units::{DAY, SECOND, WEEK, parse_size, parse_span, plain_words};
pub use unkept::OffFolders;
pub use values::{Body, Change, Entry, Event, Extent, Inode, Moment, Name, Placed, Save};
pub use view::{Layer, View, split_born};
pub use watchers::Watcher;

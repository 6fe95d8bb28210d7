//! The journal and the immutable objects of a volume, over any m of n stores.
//!
//! The log knows no files. It orders opaque records, each of which is durable whole or not at all,
//! and it keeps opaque objects that records refer to. A checkpoint is itself a record, so one rule
//! (the newest chain wins) settles every race between writers. Checkpoints as separate objects were
//! rejected because a replaced writer could still add one.

mod append;
pub mod codec;
mod copy;
mod copy_check;
mod create;
mod error;
mod fence;
mod findings;
mod inspect;
mod journal;
mod label;
mod listing;
mod log;
mod marker;
mod members;
mod object_id;
mod objects;
mod open;
mod owner;
mod read;
mod record;
mod recover;
mod rejoin;
mod roll_call;
mod roster;
mod shard;
mod slots;
mod status;
mod watch;

pub use annal_seal::{Cost, Stretched, Stretching, VolumeId};
pub use copy::{Recipients, Shipment};
pub use copy_check::Copies;
pub use create::{check_fit, create};
pub use error::{Error, Result};
pub use findings::{Fault, Inspection};
pub use label::{Chunking, Settings};
pub use log::{Connect, Log};
pub use object_id::{ObjectId, Shelf};
pub use open::{HeadStart, Mode, Open, volume_id};
pub use owner::Owner;
pub use recover::Recovered;
pub use shard::Spread;
pub use slots::destroy_remains;
pub use status::{StoreRole, StoreStatus};

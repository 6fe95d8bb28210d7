//! The program as its users meet it. These need root, `/dev/fuse`, and the programs that `scripts/test` installs.

mod backup;
mod branches;
mod commands;
mod conformance;
mod durability;
mod files;
mod keys;
mod network;
mod past;
mod s3;
mod sharing;
mod space;
mod stores;
mod support;
mod undo;

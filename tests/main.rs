//! The program as its users meet it. These need root, `/dev/fuse`, and the programs that
//! `scripts/test` installs.

mod actions;
mod adopt;
mod alarm;
mod backup;
mod branches;
mod browser;
mod cluster;
mod commands;
mod conformance;
mod contention;
mod durability;
mod failover;
mod files;
mod format;
mod grep;
mod guide;
mod install;
mod jobs;
mod keys;
mod locks;
mod mounting;
mod network;
mod nfs;
mod nightly;
mod ninep;
mod offline;
mod past;
mod restoring;
mod s3;
mod search;
mod secrets;
mod sharing;
mod space;
mod stopping;
mod stores;
mod support;
mod tar;
mod terminal;
mod threads;
mod trash;
mod undo;
mod webdav;

mod wholes;

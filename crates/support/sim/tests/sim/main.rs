//! The real code on a simulated machine. These are modules of one program, which links once.

mod access;
mod branches;
mod caches;
mod clock;
mod collection;
mod crashes;
mod index;
mod merges;
mod migration;
mod model;
mod network;

mod search;
mod stores;

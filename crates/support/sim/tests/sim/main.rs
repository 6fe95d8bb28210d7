//! The real code on a simulated machine. These are modules of one program, which links once.

mod access;
mod actions;
mod alarm;
mod branches;
mod budget;
mod caches;
mod clock;
mod collection;
mod crashes;
mod index;
mod layout;
mod locks;
mod merges;
mod migration;
mod model;
mod network;
mod offline;
mod pace;
mod search;
mod stores;
mod trash;

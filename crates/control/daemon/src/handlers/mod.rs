//! What each command does. The files match those that declare the commands.

mod access;
mod changing;
mod export;
mod grep;
mod import;
mod jobs;
mod keys;
mod live;
mod log;
mod looking;
mod names;
mod protection;
mod reading;
mod search;
mod space;
mod stores;
mod team;

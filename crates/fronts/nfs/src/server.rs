//! What all connections share.

use crate::replies::Replies;
use crate::share::Share;

pub struct Server {
    pub shares: Vec<Share>,
    pub replies: Replies,
}

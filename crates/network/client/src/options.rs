//! How a client is set up.

use std::sync::Arc;
use std::time::Duration;

use annal_env::Env;

use crate::DiskCache;

pub struct Options {
    pub env: Env,
    pub memory_bytes: usize,
    pub disk: Option<Arc<DiskCache>>,
    /// How long a call waits while the server cannot be reached.
    pub timeout: Duration,
    pub marker: Option<Vec<u8>>,
    /// Who everything appears to belong to. With `None`, owners are numeric.
    pub shown_owner: Option<(u32, u32)>,
    /// It is in the server's own process. So it cannot outlive a change that has been made, and
    /// need not keep one.
    pub is_resident: bool,
}

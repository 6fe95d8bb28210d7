//! What is shown of a store.

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct StoreStatus {
    pub location: String,
    pub role: StoreRole,
    pub answering: bool,
    pub behind: bool,
    pub lag_bytes: u64,
    /// When a scrub last finished with it present. The log does not know, and leaves it empty.
    pub last_scrub: Option<annal_env::WallNanos>,
    pub errors: u64,
    pub last_error: Option<String>,
    /// Whether it is known to keep what is deleted.
    #[serde(default)]
    pub versioned: bool,
    /// For a locked copy.
    pub lock: Option<annal_store::LockState>,
    /// Why its locks could not be renewed.
    pub renewal_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StoreRole {
    Member,
    Leaving,
    Copy,
    Evicted,
}

impl StoreStatus {
    /// Why its locks protect less than they should.
    pub fn lock_trouble(&self) -> Option<String> {
        if let Some(cause) = &self.renewal_error {
            return Some(format!(
                "the locks on {} cannot be renewed: {cause}",
                self.location
            ));
        }
        let lock = self.lock.filter(|lock| lock.is_lapsing())?;
        let until = jiff::Timestamp::from_nanosecond(lock.until?.into()).unwrap_or_default();
        let verb = if lock.left_nanos > 0 { "ends" } else { "ended" };
        Some(format!(
            "the lock on {} {verb} at {}, since the volume has not been open for writing; mount \
             it, or run `annal gc`, to renew it",
            self.location,
            until.strftime("%Y-%m-%dT%H:%M:%SZ")
        ))
    }

    pub(crate) fn evicted(location: &str) -> Self {
        let location = location.to_owned();
        let role = StoreRole::Evicted;
        Self {
            location,
            role,
            answering: false,
            behind: true,
            lag_bytes: 0,
            last_scrub: None,
            errors: 0,
            last_error: None,
            versioned: false,
            lock: None,
            renewal_error: None,
        }
    }
}

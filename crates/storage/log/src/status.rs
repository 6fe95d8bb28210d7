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
        }
    }
}

//! How far back the past reaches, and what threatens it.

use annal_env::WallNanos;
use annal_fs::Errno;
use annal_reclaim::RuinedFile;
use annal_rows::{Alarm, MAIN, Result, unless};
use serde::{Deserialize, Serialize};

use crate::Volume;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outlook {
    /// Every moment since then is kept. `None` if none has been thinned.
    pub moments_since: Option<WallNanos>,
    /// The same, for each version of a small file.
    pub saves_since: Option<WallNanos>,
    /// Until then, the budget has taken some saves of the names that cost most.
    pub saves_trimmed_until: Option<WallNanos>,
    pub trashed: u64,
    pub alarm: Option<Alarm>,
}

/// A file that nothing should change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DecoyInfo {
    pub path: Vec<u8>,
    /// Unless it is the first.
    pub branch: Option<String>,
}

impl Volume {
    /// Never waits for a store.
    pub fn outlook(&self) -> Outlook {
        let catalog = self.db.catalog();
        let protection = &catalog.protection;
        let if_set = |time: WallNanos| Some(time).filter(|time| *time > 0);
        Outlook {
            moments_since: if_set(catalog.kept.horizon_time),
            saves_since: if_set(protection.saves_since),
            saves_trimmed_until: if_set(protection.saves_trimmed_until)
                .filter(|time| *time > protection.saves_since),
            trashed: catalog.trash.len() as u64,
            alarm: protection.alarm.clone(),
        }
    }

    /// Offers each file that the alarm is about, until `accept` wants no more.
    pub fn ruined_files(&self, accept: &mut dyn FnMut(RuinedFile) -> bool) -> Result<()> {
        annal_reclaim::ruined_files(&self.db, accept)
    }

    pub fn decoys(&self) -> Result<Vec<DecoyInfo>> {
        let decoys = self.db.catalog().protection.decoys.clone();
        let mut described = Vec::new();
        for decoy in decoys {
            let path = unless(
                Errno::NOENT,
                self.db.present_of(decoy.branch).path_to(&decoy.name),
            )?;
            let branch = self
                .db
                .catalog()
                .name_of(decoy.branch)
                .filter(|_| decoy.branch != MAIN);
            described.extend(path.map(|path| DecoyInfo { path, branch }));
        }
        Ok(described)
    }
}

//! Commands that limit, measure and free space.

use annal_volume::{Collected, Forgotten, Policy, SpaceUse};
use annal_volume::{Forecast, Forgetting, TrashInfo};
use serde::{Deserialize, Serialize};

use super::Proof;
use crate::text::show_size;
use crate::{Audit, Command, Concern, Needs, Permission};

#[derive(Serialize, Deserialize)]
pub struct ShowLimits;

impl Command for ShowLimits {
    type Reply = Limits;

    fn name(&self) -> &'static str {
        "quota"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::WholeVolume
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

#[derive(Serialize, Deserialize)]
pub struct Limits {
    pub policy: Policy,
    /// What its budget comes to.
    pub budget_bytes: Option<u64>,
    pub quota_bytes: Option<u64>,
    pub stored_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct SetPolicy {
    pub policy: Policy,
    pub proof: Proof,
}

impl Command for SetPolicy {
    type Reply = Limits;

    fn name(&self) -> &'static str {
        "retain"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::durably(self.policy.to_string())
    }
}

/// What would go if a policy were set, or without one, at the next collection.
#[derive(Serialize, Deserialize)]
pub struct ForecastPolicy(pub Option<Policy>);

impl Command for ForecastPolicy {
    type Reply = Forecast;

    fn name(&self) -> &'static str {
        "retain"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

#[derive(Serialize, Deserialize)]
pub struct SetQuota {
    pub bytes: Option<u64>,
    pub proof: Proof,
}

impl Command for SetQuota {
    type Reply = Limits;

    fn name(&self) -> &'static str {
        "quota"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::durably(self.bytes.map_or("none".into(), show_size))
    }
}

#[derive(Serialize, Deserialize)]
pub struct SetHistory {
    pub path: Vec<u8>,
    pub off: bool,
    /// With it, for the folders below the path that have such a name, now and later.
    pub glob: Option<String>,
    pub proof: Proof,
}

impl Command for SetHistory {
    type Reply = Switched;

    fn name(&self) -> &'static str {
        "history"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Names)
    }

    fn audit(&self) -> Audit {
        let switch = if self.off { "off" } else { "on" };
        let detail = format!("{switch} {}", flag_if(self.glob.is_some(), "--glob"));
        Audit::Durably {
            detail,
            about: Some(self.path.clone()),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Switched {
    pub folders: u64,
    /// The order is in the trash, and takes effect when it leaves that.
    pub is_put_off: bool,
}

/// Erases a path from everything.
#[derive(Serialize, Deserialize)]
pub struct Forget {
    pub path: Vec<u8>,
    pub what: Forgetting,
    /// Being at a mounted volume's keyboard must not be enough to erase its past.
    pub proof: Proof,
}

impl Command for Forget {
    type Reply = Forgotten;

    fn name(&self) -> &'static str {
        "forget"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_write(Concern::Content)
    }

    fn audit(&self) -> Audit {
        Audit::durably(match &self.what {
            Forgetting::Everything => String::new(),
            Forgetting::Past => "--past".into(),
            Forgetting::Before(moment) => format!("--past --before {moment}"),
        })
    }
}

/// About what [`Forget`] would free.
#[derive(Serialize, Deserialize)]
pub struct EstimateForgetting {
    pub path: Vec<u8>,
    pub what: Forgetting,
}

impl Command for EstimateForgetting {
    type Reply = Freeable;

    fn name(&self) -> &'static str {
        "forget"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

#[derive(Serialize, Deserialize)]
pub struct Freeable {
    /// Before redundancy.
    pub bytes: u64,
}

/// Applies retention and frees space.
#[derive(Serialize, Deserialize)]
pub struct Collect {
    pub dry_run: bool,
    pub trusts_clock: bool,
    /// Only trusting the clock takes one.
    pub proof: Proof,
}

impl Command for Collect {
    type Reply = Collected;

    fn name(&self) -> &'static str {
        "gc"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        Vec::new()
    }

    fn needs(&self) -> Needs {
        Needs {
            writes: !self.dry_run,
            concern: Concern::Names,
        }
    }

    fn audit(&self) -> Audit {
        if self.dry_run {
            return Audit::Never;
        }
        Audit::durably(flag_if(self.trusts_clock, "--trust-clock"))
    }
}

#[derive(Serialize, Deserialize)]
pub struct MeasureSpace {
    pub path: Vec<u8>,
}

impl Command for MeasureSpace {
    type Reply = Measured;

    fn name(&self) -> &'static str {
        "du"
    }

    fn permission(&self) -> Permission<'_> {
        Permission::AdminOnly
    }

    fn paths(&mut self) -> Vec<&mut Vec<u8>> {
        vec![&mut self.path]
    }

    fn needs(&self) -> Needs {
        Needs::to_read(Concern::Names)
    }

    fn audit(&self) -> Audit {
        Audit::Never
    }
}

#[derive(Serialize, Deserialize)]
pub struct Measured {
    pub used: SpaceUse,
    /// What its holders may refer to.
    pub trash: Vec<TrashInfo>,
}

fn flag_if(is_set: bool, flag: &str) -> &str {
    if is_set { flag } else { "" }
}

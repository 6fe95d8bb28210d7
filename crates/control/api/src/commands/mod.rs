//! The commands. A new one needs a type here, its name in [`with_commands`](crate::with_commands),
//! a handler in the daemon, and its flags.

mod access;
mod changing;
mod jobs;
mod live;
mod looking;
mod names;
mod protection;
mod reading;
mod search;
mod space;
mod stores;
mod team;

use serde::{Deserialize, Serialize};

pub use access::*;
pub use changing::*;
pub use jobs::*;
pub use live::*;
pub use looking::*;
pub use names::*;
pub use protection::*;
pub use reading::*;
pub use search::*;
pub use space::*;
pub use stores::*;
pub use team::*;

/// Calls a macro with the name of every command.
#[macro_export]
macro_rules! with_commands {
    ($then:ident) => {
        $then! {
            BeginJob,
            Blame,
            Cat,
            ChangeStores,
            ChangeTeam,
            Check,
            ClearAlarm,
            Collect,
            CreateBranch,
            CreateSnapshot,
            DeleteBranch,
            DeleteSnapshot,
            Diff,
            EmptyTrash,
            EndJob,
            EstimateForgetting,
            ExplainRights,
            Export,
            Extract,
            Find,
            ForecastPolicy,
            Forget,
            Grep,
            Import,
            Invite,
            IssueLink,
            IssueToken,
            List,
            ListAudit,
            ListBranches,
            ListGroups,
            ListRules,
            ListShares,
            ListSnapshots,
            ListTrash,
            ListUsers,
            Log,
            ManageKeys,
            MeasureSpace,
            Merge,
            Restore,
            RestoreFromTrash,
            Review,
            RevokeShare,
            SetDecoy,
            SetHistory,
            SetPolicy,
            SetQuota,
            SetRule,
            ShowAlarm,
            ShowLimits,
            ShowStatus,
            ShowUserQuota,
            Top,
            Trace,
            TryKey,
            Undo,
            Watch,
            Where,
        }
    };
}

macro_rules! define_any_command {
    ($($command:ident,)*) => {
        /// A command on its way to whoever answers it.
        #[derive(Serialize, Deserialize)]
        pub enum AnyCommand {
            $($command($command),)*
        }

        impl AnyCommand {
            pub fn needs(&self) -> crate::Needs {
                match self {
                    $(Self::$command(command) => crate::Command::needs(command),)*
                }
            }
        }

        $(impl From<$command> for AnyCommand {
            fn from(command: $command) -> Self {
                Self::$command(command)
            }
        })*
    };
}

with_commands!(define_any_command);

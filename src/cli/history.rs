//! The commands that work with the past, and their flags.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use annal_api::Failure;
use annal_volume::{ActionId, Policy, Prefer, Selection, Undone};
use clap::{Args, Subcommand, ValueEnum};

use super::TargetArg;
use crate::units;

#[derive(Subcommand)]
pub enum HistoryCommand {
    /// List a file's versions, or what each command did below a folder
    #[command(
        after_help = "Examples:\n  annal log\n  annal log -p report.txt\n  annal log --program git --since yesterday\n  annal log --deleted ~/work"
    )]
    Log(Log),
    /// Show which save wrote each line of a file
    #[command(after_help = "Example:\n  annal blame report.txt")]
    Blame {
        /// A text file inside a mount, now or at a moment
        file: OsString,
    },
    /// Show how two files or trees differ
    #[command(after_help = "Exits with 1 if they differ.\n\n\
             Examples:\n  annal diff report.txt\n  annal diff --stat .@@yesterday\n  annal diff . /mnt/usb/work")]
    Diff(Diff),
    /// Put a file or a tree back as it was, in one change that can be undone
    #[command(
        after_help = "Examples:\n  annal restore .@@14:30\n  annal restore report.txt@@v3 old-report.txt"
    )]
    Restore(Restore),
    /// Reverse what one command did, and keep all else
    #[command(
        after_help = "Exits with 1 if later work conflicts with that.\n\nExamples:\n  annal undo\n  annal undo ~/work a41"
    )]
    Undo(Undo),
    /// Name a moment, which is then always kept
    #[command(
        subcommand,
        after_help = "Example:\n  annal snapshot create before-upgrade"
    )]
    Snapshot(SnapshotCommand),
    /// Make, list or delete branches: copies of the whole tree that cost nothing
    #[command(
        subcommand,
        after_help = "Example:\n  annal branch create ~/work experiment"
    )]
    Branch(BranchCommand),
    /// Bring in what a branch has changed below a path, all or none
    #[command(
        after_help = "Exits with 1 if there are conflicts.\n\nExample:\n  annal merge ~/work experiment"
    )]
    Merge(Merge),
    /// Show or set how long history is kept
    #[command(
        after_help = "Example:\n  annal retain ~/work all:1d,daily:30d,monthly:forever,saves:1y,budget:10%"
    )]
    Retain {
        #[command(flatten)]
        target: TargetArg,
        /// `default`, or a list of all, hourly, daily, weekly, monthly, yearly and saves, each with
        /// a span; budget with a size or a percentage; and last with a count of imports
        policy: Option<Policy>,
        /// Only say what would go
        #[arg(long)]
        dry_run: bool,
    },
    /// Turn history on or off below a folder
    #[command(
        after_help = "Examples:\n  annal history off build\n  annal history off ~/work --glob node_modules"
    )]
    History(Switching),
    /// Erase a path from the present, the past, snapshots, branches and the stores
    #[command(
        after_help = "Exits with 1 while a store is absent.\n\nExample:\n  annal forget passwords.txt"
    )]
    Forget(Forget),
    /// Apply retention and free space now
    #[command(after_help = "Example:\n  annal gc ~/work")]
    Gc {
        #[command(flatten)]
        target: TargetArg,
        /// Only estimate what would be freed
        #[arg(long)]
        dry_run: bool,
        /// Resume retention that a jump of the clock has paused. This needs the passphrase
        #[arg(long, conflicts_with = "dry_run")]
        trust_clock: bool,
    },
    /// Show the space that the present, history, snapshots and branches take, and what is largest
    #[command(after_help = "Example:\n  annal du ~/work")]
    Du {
        #[arg(default_value = ".")]
        path: OsString,
        /// List what holds most of the past, each with the command that would free it
        #[arg(long)]
        why: bool,
    },
    /// Show or set the limit on stored bytes
    #[command(
        after_help = "Examples:\n  annal quota ~/work 2TB\n  annal quota ~/team 50GB --user design"
    )]
    Quota {
        #[command(flatten)]
        target: TargetArg,
        /// In all stores together, or `none`
        #[arg(value_parser = parse_limit)]
        size: Option<Limit>,
        /// Limit the bytes in this user's files instead
        #[arg(long)]
        user: Option<String>,
    },
}

#[derive(Args)]
pub struct Forget {
    /// It need not exist any more
    pub path: OsString,
    /// Keep what is there now
    #[arg(long)]
    pub past: bool,
    /// With --past, erase only the versions that had been replaced by then
    #[arg(long, value_name = "MOMENT", requires = "past")]
    pub before: Option<String>,
    /// Only say how much would be freed
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Log {
    /// A path inside a mount. It need not exist any more
    #[arg(default_value = ".")]
    pub path: OsString,
    /// List what is gone from a folder and the folders below it
    #[arg(long)]
    pub deleted: bool,
    /// List what each command did [default: for a folder, on a terminal]
    #[arg(long, conflicts_with_all = ["deleted", "changes"])]
    pub actions: bool,
    /// List each save, deletion and rename [default: for a folder, otherwise]
    #[arg(long, conflicts_with = "deleted")]
    pub changes: bool,
    /// List the actions, each with the entries that it changed
    #[arg(long, conflicts_with_all = ["deleted", "changes", "patch"])]
    pub name_status: bool,
    /// Show how the lines changed
    #[arg(long, short = 'p')]
    pub patch: bool,
    /// Only from this moment on
    #[arg(long, value_name = "MOMENT")]
    pub since: Option<String>,
    /// Only up to this moment
    #[arg(long, value_name = "MOMENT")]
    pub until: Option<String>,
    /// Only what this program did, such as `git` or `git reset`
    #[arg(long, value_name = "NAME")]
    pub program: Option<String>,
    /// Only this action, with the entries that it changed
    #[arg(long, value_name = "ACTION", value_parser = parse_action)]
    pub action: Option<ActionId>,
    /// Leave out what matches: a name at any depth, or with a /, a path from PATH. May be given
    /// several times
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Vec<String>,
    /// List at most this many [default: 100 actions or changes, unless --since is given; all
    /// versions]
    #[arg(long, short = 'n', value_name = "COUNT")]
    pub limit: Option<u64>,
}

#[derive(Args)]
pub struct Diff {
    /// A file alone, with no moment, is compared with its previous version
    #[arg(value_name = "A")]
    pub old: OsString,
    /// Either may be outside the volume [default: A as it is now]
    #[arg(value_name = "B")]
    pub new: Option<OsString>,
    #[command(flatten)]
    pub form: DiffForm,
}

impl DiffForm {
    pub fn needs_patches(&self, flags: &super::Global) -> bool {
        self.stat || (!self.name_status && !flags.json)
    }
}

#[derive(Args)]
pub struct DiffForm {
    /// Print only A, M, D or R, a tab, and the path
    #[arg(long, conflicts_with = "stat")]
    pub name_status: bool,
    /// Print only how many lines differ in each file
    #[arg(long)]
    pub stat: bool,
    /// Leave out what matches: a name at any depth, or with a /, a path from the tree's root. May be
    /// given several times
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Vec<String>,
}

#[derive(Args)]
pub struct Restore {
    #[arg(value_name = "PATH@@MOMENT")]
    pub source: OsString,
    /// The path that it is to have [default: its own]
    #[arg(value_name = "DEST")]
    pub destination: Option<OsString>,
    #[command(flatten)]
    pub times: TimesFlag,
    #[command(flatten)]
    pub selection: SelectionFlags,
}

#[derive(Args)]
#[command(override_usage = "annal merge [OPTIONS] [TARGET] <BRANCH>")]
#[command(mut_arg("first", |word| word.help("What receives the changes: a path inside a mount, or one of the volume's stores for all of it [default: .]")))]
#[command(mut_arg("second", |word| word.value_name("BRANCH")))]
pub struct Merge {
    #[command(flatten)]
    pub named: Named,
    /// Settle conflicts in favour of the target (ours) or the branch (theirs)
    #[arg(long, value_name = "SIDE")]
    pub prefer: Option<Side>,
    /// Write both sides of lines that conflict into the files, as git does
    #[arg(long, conflicts_with = "prefer")]
    pub markers: bool,
    #[command(flatten)]
    pub times: TimesFlag,
    #[command(flatten)]
    pub selection: SelectionFlags,
}

#[derive(Args)]
pub struct Undo {
    /// Only what was done at or below this path is reversed
    #[arg(default_value = ".")]
    path: OsString,
    /// As `annal log` lists it, or the moment of one change in `annal log --json` [default: your
    /// last, which is shown first]
    #[arg(value_parser = parse_undone)]
    action: Option<Undone>,
    /// Settle conflicts in favour of the later work (ours) or the undo (theirs)
    #[arg(long, value_name = "SIDE")]
    pub prefer: Option<Side>,
    /// Write both sides of lines that conflict into the files, as git does
    #[arg(long, conflicts_with = "prefer")]
    pub markers: bool,
    #[command(flatten)]
    pub times: TimesFlag,
    #[command(flatten)]
    pub selection: SelectionFlags,
}

impl Undo {
    /// `annal undo a41` means the action, unless something has that name.
    pub fn path_and_action(&self) -> (&OsStr, Option<Undone>) {
        let alone = self.path.to_str().and_then(ActionId::parse);
        match alone
            .filter(|_| self.action.is_none() && std::fs::symlink_metadata(&self.path).is_err())
        {
            Some(id) => (".".as_ref(), Some(Undone::Action(id))),
            None => (&self.path, self.action),
        }
    }
}

fn parse_action(text: &str) -> Result<ActionId, String> {
    ActionId::parse(text.trim()).ok_or("give an action as `annal log` lists it, such as a41".into())
}

/// A bare number is refused, since it could be meant for either.
fn parse_undone(text: &str) -> Result<Undone, String> {
    match text
        .trim()
        .strip_prefix('=')
        .and_then(|number| number.parse().ok())
    {
        Some(number) => Ok(Undone::Change(number)),
        None => parse_action(text).map(Undone::Action),
    }
}

#[derive(Args)]
pub struct TimesFlag {
    /// Give each file the date that its content had, although `make` then takes it for old
    /// [default: now]
    #[arg(long)]
    times: bool,
}

impl TimesFlag {
    pub fn apply(&self, selection: Selection) -> Selection {
        Selection {
            keeps_times: self.times,
            ..selection
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Side {
    Ours,
    Theirs,
}

impl From<Side> for Prefer {
    fn from(side: Side) -> Self {
        match side {
            Side::Ours => Self::Ours,
            Side::Theirs => Self::Theirs,
        }
    }
}

#[derive(Args)]
pub struct SelectionFlags {
    /// Leave alone what matches: a name at any depth, or with a /, a path from the tree's root. May
    /// be given several times
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Only list what would change
    #[arg(long)]
    pub dry_run: bool,
}

impl SelectionFlags {
    pub fn with(&self, flags: &super::Global) -> Selection {
        Selection {
            exclude: self.exclude.clone(),
            dry_run: self.dry_run,
            is_confirmed: flags.yes,
            ..Selection::default()
        }
    }
}

#[derive(Args)]
pub struct Switching {
    pub switch: Switch,
    pub path: OsString,
    /// Apply it to the folders below PATH that have such a name, now and later
    #[arg(long, value_name = "NAME")]
    pub glob: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    On,
    Off,
}

// A name, which a target may come before.
#[derive(Args)]
pub struct Named {
    /// One of the volume's stores, its URL, or any path inside a mount. It can be left out for the
    /// current folder
    #[arg(value_name = "TARGET")]
    first: OsString,
    #[arg(value_name = "NAME")]
    second: Option<String>,
}

impl Named {
    pub fn target(&self) -> &OsStr {
        if self.second.is_some() {
            &self.first
        } else {
            ".".as_ref()
        }
    }

    pub fn name(&self) -> annal_api::Result<String> {
        let alone = self
            .first
            .to_str()
            .filter(|word| !word.contains('/') && !matches!(*word, "." | ".."));
        let name = self.second.as_deref().or(alone).ok_or_else(|| {
            Failure::new(
                format!(
                    "{} is a place, and no name follows it",
                    self.first.display()
                ),
                "add the name; --help has an example",
            )
        })?;
        Ok(name.into())
    }
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Name this moment, with all that has been written so far
    #[command(
        after_help = "Example:\n  annal snapshot create ~/work before-upgrade\n  ls \
             ~/work/.@@before-upgrade"
    )]
    Create {
        /// One of the volume's stores, its URL, or any path inside a mount. Alone, a word that names
        /// nothing here is the NAME [default: .]
        target: Option<OsString>,
        /// [default: one made of the time]
        name: Option<String>,
    },
    /// List the snapshots, oldest first
    #[command(after_help = "Example:\n  annal snapshot list ~/work")]
    List(TargetArg),
    /// Leave a snapshot's moment to the retention policy
    #[command(override_usage = "annal snapshot delete [OPTIONS] [TARGET] <NAME>")]
    #[command(after_help = "Example:\n  annal snapshot delete ~/work before-upgrade")]
    Delete(Named),
}

#[derive(Subcommand)]
pub enum BranchCommand {
    /// Start a branch
    #[command(override_usage = "annal branch create [OPTIONS] [TARGET] <NAME>")]
    #[command(
        after_help = "Example:\n  annal branch create ~/work experiment\n  annal mount --branch \
             experiment ~/work ~/try"
    )]
    Create {
        #[command(flatten)]
        named: Named,
        /// A time, a snapshot or a branch [default: the target's branch now]
        #[arg(long, value_name = "MOMENT")]
        from: Option<String>,
        /// Delete it when this much time has passed and it is not mounted
        #[arg(long = "for", value_name = "SPAN", value_parser = units::parse_span)]
        lasts: Option<Duration>,
    },
    /// List the branches, oldest first
    #[command(after_help = "Example:\n  annal branch list ~/work")]
    List(TargetArg),
    /// Delete a branch and its history. Its snapshots and the branches made from it stay
    #[command(override_usage = "annal branch delete [OPTIONS] [TARGET] <NAME>")]
    #[command(after_help = "Example:\n  annal branch delete ~/work experiment")]
    Delete(Named),
}

#[derive(Clone, Copy)]
pub struct Limit(pub Option<u64>);

fn parse_limit(text: &str) -> Result<Limit, String> {
    if ["none", "off", "unlimited"].contains(&text.trim().to_lowercase().as_str()) {
        return Ok(Limit(None));
    }
    Some(units::parse_size(text)?)
        .filter(|bytes| *bytes >= 1 << 20)
        .map(|bytes| Limit(Some(bytes)))
        .ok_or("give at least 1MiB, or `none`".into())
}

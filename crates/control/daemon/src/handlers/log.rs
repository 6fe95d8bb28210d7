//! Listing versions, changes and actions.

use std::cell::Cell;

use annal_api::Result;
use annal_api::commands::{Log, LogForm, LogReply};
use annal_env::WallNanos;
use annal_fs::Caller;
use annal_volume::{
    ActionId, ActionQuery, Attribution, ChangeKind, Difference, Excludes, Namespace, Patch,
    VersionInfo,
};

use crate::{Context, Handle, Replies};

/// Of a folder's changes or actions, unless more are asked for.
const USUALLY_LISTED: u64 = 100;
/// The lines of a larger version are not counted, so that a list stays quick.
const COUNTED_BYTES: u64 = 1 << 20;

struct Listing<'a, 'r> {
    log: &'a Log,
    names: &'a Namespace,
    caller: &'a Caller,
    author: u32,
    replies: &'a Replies<'r, LogReply>,
    times: std::ops::RangeInclusive<WallNanos>,
    excludes: Excludes,
    left: Cell<u64>,
}

impl Handle for Log {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        let names = files.names();
        let is_folder = names.is_folder(&context.caller, &self.path);
        let has_usual_limit =
            self.form == LogForm::Actions || (is_folder && self.form != LogForm::Deleted);
        let since = self
            .filter
            .since
            .as_ref()
            .map(|text| names.history.start_of(&names.base, text));
        let until = self
            .filter
            .until
            .as_ref()
            .map(|text| names.history.end_of(&names.base, text));
        let usual_limit = if has_usual_limit && since.is_none() {
            USUALLY_LISTED
        } else {
            u64::MAX
        };
        let listing = Listing {
            log: &self,
            names,
            caller: &context.caller,
            author: context.author(),
            replies,
            times: since.unwrap_or(Ok(WallNanos::MIN))?..=until.unwrap_or(Ok(WallNanos::MAX))?,
            excludes: Excludes::new(&self.filter.exclude)?,
            left: Cell::new(self.limit.unwrap_or(usual_limit)),
        };
        Ok(match self.form {
            _ if self.limit == Some(0) => Ok(()),
            LogForm::Deleted => listing.deleted(),
            LogForm::Actions => listing.actions(),
            LogForm::Summary if is_folder => listing.actions(),
            LogForm::Changes if is_folder => listing.changes(),
            LogForm::Summary | LogForm::Changes => listing.versions(),
        }?)
    }
}

impl Listing<'_, '_> {
    fn wants_maker(&self, user: u32, program: Option<&str>) -> bool {
        let filter = &self.log.filter;
        let is_it = |wanted: &String| {
            let rest = program.and_then(|program| program.strip_prefix(wanted.trim()));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(' '))
        };
        (!filter.is_own || user == self.author) && filter.program.as_ref().is_none_or(is_it)
    }

    fn wants(&self, time: WallNanos, user: u32, by: &Attribution) -> bool {
        self.times.contains(&time)
            && self.wants_maker(user, by.program.as_deref())
            && self
                .log
                .filter
                .action
                .is_none_or(|wanted| by.action == Some(wanted))
    }

    /// From the one that was asked about.
    fn relative<'p>(&self, path: &'p [u8]) -> &'p [u8] {
        path.strip_prefix(&self.log.path[..]).unwrap_or(path)
    }

    /// Sends an item with what belongs to it, and returns whether more are wanted.
    fn offer(&self, replies: impl IntoIterator<Item = LogReply>) -> bool {
        self.left.update(|left| left - 1);
        self.replies.send_all(replies) && self.left.get() > 0
    }

    fn patch(&self, path: &[u8], sides: [Option<&[u8]>; 2]) -> annal_volume::Result<Option<Patch>> {
        self.names.patch_between(self.caller, path, sides)
    }

    fn versions(&self) -> annal_volume::Result<()> {
        let mut versions = self.names.versions(self.caller, &self.log.path)?;
        while let Some(version) = versions.pop() {
            if !self.wants(version.time, version.user, &version.by) {
                continue;
            }
            let previous = versions.last();
            let is_small = |version: &VersionInfo| version.size <= COUNTED_BYTES;
            let counts = self.log.with_lines && is_small(&version) && previous.is_none_or(is_small);
            let patch = if counts || self.log.with_patches {
                let old = previous.and_then(|previous| previous.path.as_deref());
                self.patch(b"", [old, version.path.as_deref()])?
            } else {
                None
            };
            let lines = patch.as_ref().and_then(Patch::line_counts);
            let replies = [
                lines.map(|(added, removed)| LogReply::Lines(added, removed)),
                Some(LogReply::Version(version)),
                patch.filter(|_| self.log.with_patches).map(LogReply::Patch),
            ];
            if !self.offer(replies.into_iter().flatten()) {
                break;
            }
        }
        Ok(())
    }

    /// One that cannot be read says so, and the list goes on.
    fn patch_if_wanted(&self, path: &[u8], sides: [Option<&[u8]>; 2]) -> Option<LogReply> {
        let patch = self.log.with_patches.then(|| self.patch(path, sides))?;
        let unread = |error: annal_volume::Error| {
            let remarks = vec![format!("it cannot be read: {error}")];
            Patch::remarking(Difference::Modified(path.into()), remarks)
        };
        patch
            .unwrap_or_else(|error| Some(unread(error)))
            .map(LogReply::Patch)
    }

    fn deleted(&self) -> annal_volume::Result<()> {
        self.names
            .deleted(self.caller, &self.log.path, &mut |gone, version| {
                let path = self.relative(&gone);
                if !self.wants(version.time, version.user, &version.by) || self.excludes.hides(path)
                {
                    return true;
                }
                let patch = self.patch_if_wanted(path, [version.path.as_deref(), None]);
                self.offer([LogReply::Deleted(gone, version)].into_iter().chain(patch))
            })
    }

    fn changes(&self) -> annal_volume::Result<()> {
        self.names
            .changes(self.caller, &self.log.path, &mut |change| {
                let path = self.relative(&change.path);
                if !self.wants(change.time, change.user, &change.by) || self.excludes.hides(path) {
                    return change.time >= *self.times.start();
                }
                let mut patch = None;
                if change.kind == ChangeKind::Save
                    && let Ok(new) = self.names.with_moment(&change.path, &change.moment)
                {
                    patch = self
                        .patch_if_wanted(path, [Some(&[&new[..], b",prev"].concat()), Some(&new)]);
                }
                self.offer([LogReply::Change(change)].into_iter().chain(patch))
            })
    }

    fn actions(&self) -> annal_volume::Result<()> {
        let query = ActionQuery {
            path: &self.log.path,
            ids: self
                .log
                .filter
                .action
                .map_or(ActionId::NONE..=ActionId(u64::MAX), |id| id..=id),
            is_wanted: &|action| {
                action.ended >= *self.times.start()
                    && action.began <= *self.times.end()
                    && self.wants_maker(action.user, action.program.as_deref())
            },
            is_excluded: &|path| self.excludes.hides(path),
        };
        self.names
            .actions(self.caller, &query, &mut |action, view, effects| {
                let wants_more = self.offer([LogReply::Action(action)]);
                for effect in effects {
                    let reply = if self.log.with_patches {
                        let [old, new] = self.names.spell_effect(view, &effect)?;
                        let patch = self.patch(b"", [old.as_deref(), new.as_deref()])?;
                        patch.map(|patch| {
                            LogReply::Patch(Patch {
                                difference: effect.difference,
                                ..patch
                            })
                        })
                    } else {
                        self.log
                            .with_entries
                            .then_some(LogReply::Entry(effect.difference))
                    };
                    if !self.replies.send_all(reply) {
                        return Ok(false);
                    }
                }
                Ok(wants_more)
            })
    }
}

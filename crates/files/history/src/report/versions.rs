//! The versions of a path, for `log`.

use annal_env::WallNanos;
use annal_fs::{Caller, Errno, Kind};
use annal_rows::acl::SEARCH;
use annal_rows::{Attribution, Error, Result, declined, path, unless};

use crate::namespace::Walk;
use crate::{Lineages, Namespace, Step, local_time, parse_steps, split_node};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct VersionInfo {
    pub number: u64,
    pub time: WallNanos,
    pub kind: Kind,
    pub size: u64,
    pub user: u32,
    pub by: Attribution,
    /// The transaction that made it.
    pub moment: u64,
    /// A path from the root that opens it, unless moments are switched off.
    pub path: Option<Vec<u8>>,
}

impl Namespace {
    /// The nearest folder above a path that exists. It decides which view the path is in.
    pub fn deepest_folder<'a>(
        &self,
        caller: &Caller,
        mut path: &'a [u8],
    ) -> Result<(&'a [u8], Walk<'_>)> {
        loop {
            path = path::split(path).map_or(&[], |(parent, _)| parent);
            match self.walk(caller, path) {
                Ok(walk) if self.attributes(walk.end())?.kind == Kind::Folder => {
                    return Ok((path, walk));
                }
                Ok(_) | Err(Error::Refused(Errno::NOENT | Errno::NOTDIR)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The versions of a path, oldest first. It need not exist any more, and nor need its folder.
    pub fn versions(&self, caller: &Caller, path: &[u8]) -> Result<Vec<VersionInfo>> {
        // The versions on a branch, or up to a snapshot, are those of the same path below that
        // root.
        if let Some((folder, (name, moment))) =
            path::split(path).and_then(|(folder, name)| Some((folder, self.split_moment(name)?)))
            && let Some([Step::Name(named), ..]) =
                parse_steps(moment, &local_time(&self.db)).as_deref()
            && name != b"."
            && self.base.walk(folder)?.is_some()
            && !self.is_own_name(path)?
        {
            let marker = self.options.marker.as_deref().unwrap_or_default();
            return self
                .versions(
                    caller,
                    &[b"/.", marker, named.as_bytes(), folder, b"/", name].concat(),
                )
                .map_err(|error| self.explain(path, error));
        }
        // A version stands for its file, unless there is a real entry of that name.
        let base = path::split(path)
            .and_then(|(folder, name)| Some(path::join(folder, self.split_moment(name)?.0)));
        let is_past = || {
            self.walk(caller, path)
                .is_ok_and(|walk| split_node(walk.end()).0 != 0)
        };
        let path = base
            .as_deref()
            .filter(|_| is_past())
            .map_or(path, |base| base.strip_suffix(b"/.").unwrap_or(base));
        let (folder, walk) = self.deepest_folder(caller, path)?;
        self.require(caller, walk.end(), SEARCH)?;
        let spot = self.spot(&self.node(walk.end())?)?;
        let marker = self.options.marker.as_deref();
        // A folder that is gone is reached through `all`, and so is each folder that was last of
        // its name in it.
        let mut spelling = folder.to_vec();
        let rest = &path[folder.len()..];
        let mut path = spot.path;
        let mut names = path::names(rest).enumerate().peekable();
        while let Some((depth, name)) = names.next() {
            spelling = path::join(&spelling, name);
            path = path::join(&path, name);
            let last_kind = || {
                Ok::<_, Error>(
                    spot.view
                        .lineage(&path)?
                        .versions
                        .last()
                        .map(|last| last.save.kind),
                )
            };
            if names.peek().is_some() && (depth == 0 || last_kind()? != Some(Kind::Folder)) {
                spelling.extend([marker.unwrap_or_default(), b"all"].concat());
            }
        }
        let opening = |marker: &[u8], number| {
            [
                if spelling.is_empty() {
                    b"/."
                } else {
                    &spelling[..]
                },
                marker,
                format!("v{number}").as_bytes(),
            ]
            .concat()
        };
        let question = self.question(&spot.view, &path);
        // A version that has gone on elsewhere can outlast every moment of the folders that it was
        // saved in.
        let has_way = path::split(&spelling).is_none_or(|(way, _)| {
            way == folder
                || self.walk(caller, way).is_ok_and(|walk| {
                    self.attributes(walk.end())
                        .is_ok_and(|found| found.kind == Kind::Folder)
                })
        });
        let mut versions = Vec::new();
        let mut is_any_denied = false;
        for version in &question.lineage(|_| false)?.versions {
            let (Some(item), number) = (
                unless(Errno::NOENT, question.item_of(version))?,
                version.number,
            ) else {
                continue;
            };
            match self.require_in(caller, &item, SEARCH) {
                Err(Error::Refused(Errno::ACCESS)) => {
                    is_any_denied = true;
                    continue;
                }
                allowed => allowed?,
            }
            // No path opens it here. It is listed under the name that it went on to.
            if !has_way && item.view.only.is_some() {
                continue;
            }
            let size = item.view.named_inode(item.ino)?.size;
            let by_moment = |marker: &[u8]| {
                Ok::<_, Error>(
                    [
                        &b"/."[..],
                        marker,
                        self.spell_moment(&item.view).as_bytes(),
                        &item.view.path_of(item.ino)?[..],
                    ]
                    .concat(),
                )
            };
            let path = marker
                .map(|marker| {
                    if has_way {
                        Ok(opening(marker, number))
                    } else {
                        by_moment(marker)
                    }
                })
                .transpose()?;
            versions.push(VersionInfo {
                number,
                time: version.save.time,
                kind: item.kind,
                size,
                user: version.save.user,
                by: self.db.attribution(version.save.action)?,
                moment: version.save.at.0,
                path,
            });
        }
        if versions.is_empty() && spot.view.walk(question.path)?.is_some() {
            if is_any_denied {
                return Err(declined(
                    "its versions were saved when you had no right to it",
                    "ask someone who had; you will see the versions that are saved from now on",
                ));
            }
            return Err(declined(
                "it has no versions, since it was written while its history was off",
                "`annal history on` keeps later ones",
            ));
        }
        if versions.is_empty() {
            Err(Errno::NOENT.into())
        } else {
            Ok(versions)
        }
    }
}

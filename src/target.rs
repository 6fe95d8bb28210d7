//! Finding the volume that a command is about: mounted here, or else opened for the command's own use.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use annal_volume::{Files, FilesOptions};

use crate::cli::Global;
use crate::control::{Client, MountPoint, Query, Replies, Request};
use crate::failure::{Failure, Result};
use crate::mounts::{self, MountInfo};
use crate::session::{Plan, this_user};
use crate::{passphrase, service, stores};

pub struct Target<'a> {
    flags: &'a Global,
    place: Place,
}

enum Place {
    Mounted(Client, Option<MountInfo>),
    Stored(Plan),
}

pub fn daemon_of(mount: &MountInfo) -> Result<Client> {
    let dead = || {
        Failure::new(
            format!("the daemon behind {} has ended", mount.point.display()),
            "mount the volume there again; all that was synced is safe",
        )
    };
    Client::find(&mount.source, mount.uid).ok_or_else(dead)
}

/// The daemon that writes this volume from this state directory.
pub fn writer_of(plan: &Plan) -> Result<Option<Client>> {
    Ok(plan.state()?.writer().and_then(|socket| Client::find(&socket, this_user().uid)))
}

impl<'a> Target<'a> {
    /// A store, or any path inside a mount.
    pub fn volume(flags: &'a Global, typed: &OsStr) -> Result<Self> {
        if let Some(volume) = &flags.volume {
            return Self::stored(flags, volume);
        }
        let mount = mounts::resolve(Path::new(typed))
            .ok()
            .filter(|_| !stores::is_remote(typed))
            .and_then(|path| mounts::containing(&path));
        match mount {
            // One volume's store may be kept in another's mount.
            Some(mount) if Path::new(typed).file_name().is_none() || !stores::holds_volume(typed, &mount) => {
                Ok(Self { flags, place: Place::Mounted(daemon_of(&mount)?, Some(mount)) })
            }
            _ => Self::stored(flags, typed),
        }
    }

    /// A path inside a mount, or inside `--volume`, and where that is from the volume's root.
    pub fn path(flags: &'a Global, typed: &OsStr) -> Result<(Self, Vec<u8>)> {
        if let Some(volume) = &flags.volume {
            return Ok((Self::stored(flags, volume)?, from_root(Path::new(typed))));
        }
        // A link has a history of its own, so the last name is not followed.
        let resolve = |path: &Path| mounts::resolve(path).map_err(|error| Failure::at(typed, error));
        let whole = std::path::absolute(typed).map_err(|error| Failure::at(typed, error))?;
        let unfollowed = whole
            .parent()
            .zip(whole.file_name())
            .map(|(folder, name)| resolve(folder).map(|folder| folder.join(name)))
            .transpose()?;
        let path = unfollowed.filter(|path| mounts::containing(path).is_some()).map_or_else(|| resolve(&whole), Ok)?;
        let outside = || {
            Failure::new(
                format!("{} is not inside an annal mount", path.display()),
                "mount the volume, or put --volume VOLUME before the command",
            )
        };
        let mount = mounts::containing(&path).ok_or_else(outside)?;
        let inside = from_root(&mount.root.join(path.strip_prefix(&mount.point).expect("the mount contains it")));
        Ok((Self { flags, place: Place::Mounted(daemon_of(&mount)?, Some(mount)) }, inside))
    }

    fn stored(flags: &'a Global, typed: &OsStr) -> Result<Self> {
        let plan = Plan::new(stores::locate(typed)?, false)?;
        Ok(Self { flags, place: writer_of(&plan)?.map_or(Place::Stored(plan), |client| Place::Mounted(client, None)) })
    }

    /// A path from the volume's root, as the user can open it.
    pub fn show(&self, path: &[u8]) -> Vec<u8> {
        let Place::Mounted(_, Some(mount)) = &self.place else { return path.to_vec() };
        let below = Path::new(OsStr::from_bytes(path)).strip_prefix(&mount.root);
        below.map_or(path.to_vec(), |below| mount.point.join(below).as_os_str().as_bytes().to_vec())
    }

    pub fn ask(&self, query: Query, replies: Replies) -> Result<()> {
        match &self.place {
            Place::Mounted(client, mount) => client.ask(
                &Request::Ask { through: mount.as_ref().map(|mount| MountPoint(mount.point.clone())), query },
                replies,
            ),
            Place::Stored(plan) => {
                let passphrase = if let Query::Keys { passphrase, .. } = &query {
                    passphrase.clone()
                } else {
                    passphrase::get(self.flags, false)?
                };
                let session = Plan { writing: query.writes(), ..plan.clone() }.open(&passphrase)?;
                let answered = service::answer(
                    &Files::new(session.volume.clone(), FilesOptions::default()),
                    &this_user(),
                    query,
                    replies,
                );
                answered.and(session.volume.close().map_err(Failure::from))
            }
        }
    }
}

fn from_root(path: &Path) -> Vec<u8> {
    let mut names = Vec::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => names.push([b"/", name.as_bytes()].concat()),
            Component::ParentDir => _ = names.pop(),
            _ => {}
        }
    }
    names.concat()
}

//! Who asks, and what they can see.

use crate::Replies;
use annal_api::Notice;
use annal_volume::{Authority, TrashId};
use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use annal_api::commands::Proof;
use annal_api::{Failure, Result, Viewpoint};
use annal_fs::Caller;
use annal_server::{Pause, Served, Visitor};
use annal_volume::{Files, FilesOptions, Volume};

pub struct Context<'a> {
    pub(crate) volume: &'a Arc<Volume>,
    pub(crate) caller: Caller,
    pub(crate) through: Viewpoint,
    /// The mounts that the caller may use.
    pub(crate) mounts: Vec<(PathBuf, Arc<Files>)>,
    /// This machine's state directory.
    pub(crate) state_root: &'a Path,
    /// Set if the volume is being served.
    pub(crate) served: Option<&'a Arc<Served>>,
    /// Set if the caller is on another machine.
    pub(crate) visit: Option<Visit<'a>>,
    /// Whether the caller has just opened the volume, with a passphrase.
    pub(crate) is_opener: bool,
}

pub(crate) struct Visit<'a> {
    pub visitor: &'a Visitor,
    pub author: u32,
    /// Whether they were an admin when the command began.
    pub was_admin: bool,
    /// Where the files of an import come from.
    pub receiver: Option<RefCell<&'a mut annal_wire::Receiver>>,
}

impl<'a> Context<'a> {
    /// With no mount and no client.
    pub fn new(
        volume: &'a Arc<Volume>,
        caller: Caller,
        through: Viewpoint,
        state_root: &'a Path,
    ) -> Self {
        Self {
            volume,
            caller,
            through,
            mounts: Vec::new(),
            state_root,
            served: None,
            visit: None,
            is_opener: false,
        }
    }

    /// For a command that has opened the volume for its own use.
    pub fn of_opener(volume: &'a Arc<Volume>, through: Viewpoint, state_root: &'a Path) -> Self {
        let caller = annal_api::this_user().as_admin();
        Self {
            is_opener: true,
            ..Self::new(volume, caller, through, state_root)
        }
    }

    /// Whether a process that stays has the volume open, and not just this command.
    pub(crate) fn has_daemon(&self) -> bool {
        self.served.is_some() || !self.mounts.is_empty()
    }

    /// The key slot whose passphrase the caller has.
    pub(crate) fn slot_of(&self, proof: &Proof) -> Result<String> {
        let log = self.volume.log();
        Ok(match proof {
            Some(key) => log.slot_of(key),
            None if self.is_opener => log.own_slot(),
            None => Err(annal_log::Error::WrongPassphrase),
        }?)
    }

    /// A passphrase that opens no slot may be that of another volume, and counts as none.
    pub(crate) fn authority(&self, proof: &Proof) -> Authority {
        match self.slot_of(proof) {
            Ok(_) => Authority::Passphrase,
            Err(_) => Authority::Account,
        }
    }

    /// Tells the caller what has gone in the trash.
    pub(crate) fn tell_of_trash<R>(
        &self,
        ids: impl IntoIterator<Item = TrashId>,
        replies: &Replies<R>,
    ) -> Result<()> {
        for id in ids {
            if let Some(info) = self.volume.trashed(id)? {
                replies.notice(Notice::Trashed(info));
            }
        }
        Ok(())
    }

    /// Who is named in the history.
    pub(crate) fn author(&self) -> u32 {
        self.visit
            .as_ref()
            .map_or(self.caller.uid, |visit| visit.author)
    }

    /// A user of the volume, or else one of this machine.
    pub(crate) fn name_of(&self, user: u32) -> String {
        self.volume
            .team()
            .name_of(user)
            .unwrap_or_else(|| user_name(user))
    }

    /// While it lasts, no client changes anything. Afterwards, none has anything cached.
    pub(crate) fn pause_clients(&self) -> Result<Option<Pause>> {
        let paused = self.served.map(|served| served.pause(None));
        self.require_welcome()?;
        Ok(paused)
    }

    /// For after a wait, during which the caller may have been removed, or the volume handed over.
    pub(crate) fn require_welcome(&self) -> Result<()> {
        if let Some(served) = self.served {
            served.require_serving()?;
        }
        if !self.is_welcome() {
            return Err(Failure::new(
                "your rights were taken away meanwhile",
                "ask an admin",
            ));
        }
        Ok(())
    }

    /// Whether the caller still is what they were when the command began.
    pub(crate) fn is_welcome(&self) -> bool {
        let Some(visit) = &self.visit else {
            return true;
        };
        visit
            .visitor
            .principal()
            .is_ok_and(|now| now.caller.is_root() || !visit.was_admin)
    }

    /// For an answer that goes on, with the groups that the caller has by now.
    pub(crate) fn caller_now(&self) -> Result<Caller> {
        match &self.visit {
            Some(visit) => Ok(visit.visitor.principal()?.caller.clone()),
            None => Ok(self.caller.clone()),
        }
    }

    /// What the caller is looking at.
    pub(crate) fn files(&self) -> Result<Arc<Files>> {
        self.files_through(&self.through)
    }

    pub(crate) fn files_through(&self, viewpoint: &Viewpoint) -> Result<Arc<Files>> {
        if let Some(visit) = &self.visit {
            return Ok(visit.visitor.files.clone());
        }
        if let Viewpoint::Mount(point) = viewpoint
            && let Some((_, files)) = self.mounts.iter().find(|(own, _)| *own == point.0)
        {
            return Ok(files.clone());
        }
        if !self.caller.is_root() {
            return Err(not_an_admin());
        }
        match (viewpoint, &self.mounts[..]) {
            (Viewpoint::Branch(branch), _) => {
                let options = FilesOptions {
                    branch: branch.clone(),
                    ..FilesOptions::default()
                };
                Ok(Arc::new(Files::new(self.volume.clone(), options)?))
            }
            // It is a bind mount, which can only be told from the others if there are none.
            (Viewpoint::Mount(_), [(_, only)]) => Ok(only.clone()),
            (Viewpoint::Mount(_), _) => Err(Failure::new(
                "it is a copy of one of several mounts",
                "name the path in the original",
            )),
        }
    }
}

pub fn not_an_admin() -> Failure {
    Failure::new(
        "only the user who mounted the volume, or root, may do this",
        "ask that user",
    )
}

/// The name that this machine has for a user, or else the number.
pub fn user_name(uid: u32) -> String {
    thread_local!(static USERS: uzers::UsersCache = uzers::UsersCache::new());
    let user = USERS.with(|users| uzers::Users::get_user_by_uid(users, uid));
    user.map_or(uid.to_string(), |user| {
        user.name().to_string_lossy().into_owned()
    })
}

//! What a merge or an undo may do for someone who is not an admin: no more than they could by hand.

use annal_branch::Blueprint;
use annal_fs::{Caller, Errno, Kind, Rights};
use annal_rows::acl::{READ, SEARCH, WRITE};
use annal_rows::{Ino, Name, ROOT, Result, Side, unless};
use annal_team::Team;

use super::Merge;
use super::blend::Recipe;
use super::changes::Part;
use super::plan::{Arrival, Plan};

const STICKY: u16 = 0o1000;
const SET_IDS: u16 = 0o6000;

impl Merge<'_> {
    pub(super) fn require_rights(&self, plan: &Plan) -> Result<()> {
        let Some(caller) = self.caller else {
            return Ok(());
        };
        for (name, _) in &plan.departures {
            self.require_removable(caller, name)?;
        }
        for (name, arrival) in &plan.arrivals {
            // A folder that this makes is covered by the one that it is made in.
            if self.ours.linked_inode(name.folder)?.is_some() {
                self.ours
                    .require_reach(caller, name.folder, WRITE | SEARCH)?;
            }
            match arrival {
                Arrival::Link(ino) if self.ours.linked_inode(*ino)?.is_some() => {
                    self.require_writable(caller, *ino)?;
                    self.require_movable(caller, *ino, name.folder)?;
                }
                Arrival::Link(_) => {}
                Arrival::Move(from) => {
                    let moved = Side::find(&self.ours, from)?.ok_or(Errno::NOENT)?;
                    self.require_movable(caller, moved.ino, name.folder)?;
                }
                Arrival::Create(_, recipe) => {
                    if matches!(
                        recipe.theirs.inode.kind,
                        Kind::BlockDevice | Kind::CharacterDevice
                    ) {
                        return Err(Errno::PERM.into());
                    }
                    self.require_movable(caller, recipe.theirs.ino, name.folder)?;
                }
            }
        }
        for (ino, recipe) in &plan.updates {
            self.require_writable(caller, *ino)?;
            if let Some(ours) = recipe
                .ours
                .as_ref()
                .filter(|ours| ours.ino != recipe.theirs.ino)
            {
                self.require_movable(caller, recipe.theirs.ino, ours.name.folder)?;
            }
        }
        Ok(())
    }

    /// Whether the caller may be shown lines of both sides of a file.
    pub(super) fn may_show(&self, Recipe { ours, theirs, .. }: &Recipe) -> Result<bool> {
        let Some((caller, ours)) = self.caller.zip(ours.as_ref()) else {
            return Ok(true);
        };
        let reads = self
            .ours
            .require_reach(caller, ours.ino, READ)
            .and_then(|()| self.theirs.require_reach(caller, theirs.ino, READ));
        Ok(unless(Errno::ACCESS, reads)?.is_some())
    }

    /// What goes to another folder takes on the rights there. That must not let a guest read it, or
    /// come to own it.
    fn require_movable(&self, caller: &Caller, ino: Ino, folder: Ino) -> Result<()> {
        let Some(inode) = self.ours.linked_inode(ino)? else {
            return Ok(());
        };
        if caller.guest.is_none() || inode.home.folder == folder {
            return Ok(());
        }
        self.ours.require_reach(caller, ino, READ)?;
        let owns = |ino| {
            unless(
                Errno::ACCESS,
                self.ours.require_reach(caller, ino, Rights::OWN.0.into()),
            )
        };
        let is_creator = inode.kind != Kind::Folder && inode.uid == caller.uid;
        // A folder that this makes has the rights of the one that it is made in.
        let mut way = self
            .theirs
            .ancestry(folder)
            .unwrap_or_default()
            .into_iter()
            .map(|(ino, _)| ino);
        let mut place = folder;
        while self.ours.linked_inode(place)?.is_none() {
            place = way.next().unwrap_or(ROOT);
        }
        if !is_creator && owns(place)?.is_some() && owns(ino)?.is_none() {
            return Err(Errno::ACCESS.into());
        }
        Ok(())
    }

    fn require_removable(&self, caller: &Caller, name: &Name) -> Result<()> {
        self.ours
            .require_reach(caller, name.folder, WRITE | SEARCH)?;
        let side = Side::find(&self.ours, name)?.ok_or(Errno::NOENT)?;
        if caller.guest.is_some() {
            return self.require_writable(caller, side.ino);
        }
        let folder = self.ours.inode(name.folder)?;
        let is_guarded =
            folder.mode & STICKY != 0 && folder.uid != caller.uid && side.inode.uid != caller.uid;
        if is_guarded {
            Err(Errno::PERM.into())
        } else {
            Ok(())
        }
    }

    /// Its mode and times may change too, which without access rules only its owner may do.
    fn require_writable(&self, caller: &Caller, ino: Ino) -> Result<()> {
        if caller.guest.is_some() {
            return self.ours.require_reach(caller, ino, WRITE);
        }
        self.ours.require_reach(caller, ino, 0)?;
        if self.ours.inode(ino)?.uid == caller.uid {
            Ok(())
        } else {
            Err(Errno::PERM.into())
        }
    }

    /// Takes from a file what would let the caller run it with powers that are not theirs.
    pub(super) fn disarm(&self, blueprint: &mut Blueprint) {
        let Some(caller) = self.caller.filter(|_| blueprint.inode.kind == Kind::File) else {
            return;
        };
        if blueprint.inode.uid != caller.uid || !caller.is_in(blueprint.inode.gid) {
            blueprint.inode.mode &= !SET_IDS;
        }
        blueprint
            .xattrs
            .retain(|(name, _)| name != b"security.capability");
    }

    /// Counts the growth of a user's files against their quota. That may read every file's size, so
    /// it is done before other writers are held up.
    pub(super) fn charge(&self, team: &Team, part: &Part) -> Result<()> {
        let Some(caller) = self.caller.filter(|caller| caller.guest.is_some()) else {
            return Ok(());
        };
        let (_, _, plan) = self.prepare(part, &mut |_| true)?;
        let own_bytes = |side: &Side| {
            if side.inode.uid == caller.uid {
                side.inode.allocated
            } else {
                0
            }
        };
        let mut added: u64 = 0;
        let mut freed: u64 = 0;
        for (name, _) in plan.departures.iter().filter(|(_, is_move)| !is_move) {
            freed += Side::find(&self.ours, name)?
                .filter(|side| side.inode.links == 1)
                .as_ref()
                .map_or(0, own_bytes);
        }
        for (_, arrival) in &plan.arrivals {
            if let Arrival::Create(_, recipe) = arrival {
                added += own_bytes(&recipe.theirs);
            }
        }
        for (_, Recipe { ours, theirs, .. }) in &plan.updates {
            added += own_bytes(theirs);
            freed += ours.as_ref().map_or(0, own_bytes);
        }
        team.charge(caller.uid, added.saturating_sub(freed))
            .map(drop)
    }
}

//! Whether a caller may use a command, and how much of the answer they may see.

use annal_api::{Failure, Permission, Result, Viewer};
use annal_fs::{Guest, NodeId, Rights};
use annal_server::Visitor;
use annal_volume::Ino;

use crate::Context;
use crate::context::{Visit, not_an_admin};

pub fn require(context: &Context, permission: Permission) -> Result<()> {
    if context.caller.is_root() {
        return Ok(());
    }
    match &context.visit {
        Some(visit) => require_of_visitor(visit.visitor, permission),
        None if is_for_users_of_a_mount(permission) && context.files().is_ok() => Ok(()),
        None => Err(not_an_admin()),
    }
}

/// For the other users of this machine, whom `--allow-other` lets in. The volume does not know
/// them.
fn is_for_users_of_a_mount(permission: Permission) -> bool {
    match permission {
        Permission::Anyone
        | Permission::AnyoneWithPast
        | Permission::AnyUser
        | Permission::WholeVolume => true,
        Permission::Member
        | Permission::MemberAtRoot
        | Permission::MemberOrToken
        | Permission::MemberNamed(_)
        | Permission::OwnerOfBranch(_)
        | Permission::AdminOnly => false,
    }
}

fn require_of_visitor(visitor: &Visitor, permission: Permission) -> Result<()> {
    let principal = visitor.principal()?;
    let Some(guest) = &principal.caller.guest else {
        return Ok(());
    };
    let only_an_admin = || {
        let cause = format!(
            "only an admin may do this, and {} is not one",
            principal.name
        );
        Err(Failure::new(cause, "`annal user list` shows the admins"))
    };
    let require_user = || {
        if principal.is_user {
            return Ok(());
        }
        Err(Failure::new(
            "only a user of the volume may do this",
            "a token is not enough; ask an admin to add you",
        ))
    };
    let require_entry = || {
        let rights = visitor
            .files
            .inspector(&principal.caller)
            .rights(visitor.root);
        if rights.is_ok_and(|held| held.has(Rights::PASS)) {
            return Ok(());
        }
        Err(Failure::new(
            "you may not enter the volume's root",
            "ask an admin for the right x there",
        ))
    };
    let owner_of = |branch| visitor.files.volume().owner_of_branch(branch);
    match permission {
        Permission::Anyone => Ok(()),
        Permission::AnyoneWithPast if guest.sees_past => Ok(()),
        Permission::AnyoneWithPast => Err(Failure::new(
            "the token does not open the past",
            "ask for one that does",
        )),
        Permission::MemberOrToken if principal.share.is_some() => Ok(()),
        Permission::AnyUser | Permission::Member | Permission::MemberOrToken => require_user(),
        Permission::WholeVolume if principal.share.is_some() && opens_all(guest) => require_entry(),
        Permission::WholeVolume | Permission::MemberAtRoot => require_entry().and(require_user()),
        Permission::MemberNamed(name) if name.to_lowercase() == principal.name.to_lowercase() => {
            require_user()
        }
        Permission::OwnerOfBranch(branch) if owner_of(branch) == Some(principal.author) => Ok(()),
        Permission::MemberNamed(_) | Permission::OwnerOfBranch(_) | Permission::AdminOnly => {
            only_an_admin()
        }
    }
}

/// Whether a token is for the whole volume, with its past and its branches.
pub(crate) fn opens_all(guest: &Guest) -> bool {
    guest.root == NodeId::ROOT && guest.sees_past && guest.branch.is_none()
}

/// `None` for a caller on this machine, from whom no reply is kept.
pub fn viewer(context: &Context) -> Result<Option<Viewer>> {
    let Some(Visit { visitor, .. }) = &context.visit else {
        return Ok(None);
    };
    let principal = visitor.principal()?;
    let root = match visitor.root {
        NodeId::ROOT => Some(Vec::new()),
        root => context.volume.team().visible_path(
            &context.caller,
            visitor.files.branch(),
            Ino(root.0),
        )?,
    };
    let is_from_an_admin = principal
        .caller
        .guest
        .as_ref()
        .is_some_and(|guest| guest.ignores_rules && opens_all(guest));
    Ok(Some(Viewer {
        root: root
            .ok_or_else(|| Failure::new("what the token shares is gone", "ask for a new token"))?,
        is_admin: principal.caller.is_root(),
        is_user: principal.is_user,
        may_count_stores: principal.share.is_some() && is_from_an_admin,
    }))
}

//! Where a mount keeps the replica of its pinned folders.

use std::path::PathBuf;
use std::sync::Arc;

use annal_api::{Failure, Result, stores};
use annal_client::Address;
use annal_env::Env;
use annal_log::{Cost, Settings};
use annal_offline::{Keeper, Opened};
use annal_replica::Access;
use annal_volume::Authority;
use annal_wire::{Identity, Refusal};

use crate::{OpenOptions, Plan};

/// For what the server has too. What it lacks is never thinned.
const POLICY: &str = "all:2d,budget:5%";

struct Folder {
    /// It has the store, the volume's own state directory, and the mark.
    path: PathBuf,
    identity: Identity,
    memory_bytes: u64,
    locked: std::fs::File,
}

/// Or why this mount can have no pinned folders.
pub fn keeper(
    state: PathBuf,
    address: &Address,
    memory_bytes: u64,
) -> std::result::Result<Box<dyn Keeper>, Refusal> {
    let view = &address.view;
    let is_plain =
        address.token.is_none() && view.at.is_none() && !view.numeric_owners && !view.read_only;
    if !is_plain || view.branch.as_ref().is_some_and(|branch| branch != "main") {
        return Err(Refusal::denial(
            "folders are pinned only in a user's ordinary mount of main",
            "mount without --token, --at, --branch, --read-only and --numeric-owners",
        ));
    }
    let failed = |error| {
        Refusal::denial(
            format!("{}: {error}", state.display()),
            "see whether its disk is full",
        )
    };
    // A user who has lost their key, and made another, must not be shut out by what the old one sealed.
    let key = address.identity.public();
    let user = key.0[..4].iter().map(|byte| format!("{byte:02x}"));
    let path = state.join(format!("{}-{}", address.volume, String::from_iter(user)));
    std::fs::create_dir_all(&path).map_err(failed)?;
    let locked = std::fs::File::open(&path).map_err(failed)?;
    if locked.try_lock().is_err() {
        return Err(Refusal::denial(
            "another mount of this volume on this machine has its pinned folders",
            "use that one, or unmount both and mount again",
        ));
    }
    Ok(Box::new(Folder {
        path,
        identity: address.identity.clone(),
        memory_bytes,
        locked,
    }))
}

impl Folder {
    /// It is there from when the volume has been made until that is to be deleted.
    fn mark(&self) -> PathBuf {
        self.path.join("whole")
    }

    fn set_mark(&self, is_there: bool) -> std::io::Result<()> {
        if is_there {
            std::fs::File::create(self.mark())?;
        } else if self.exists() {
            std::fs::remove_file(self.mark())?;
        }
        for folder in self.path.ancestors().take(4) {
            std::fs::File::open(folder)?.sync_all()?;
        }
        Ok(())
    }

    fn open_or_make(&self) -> Result<Opened> {
        let plan = Plan {
            location: stores::locate(self.path.join("store").as_os_str())?,
            state_root: self.path.join("state"),
            writing: true,
            options: OpenOptions {
                memory: self.memory_bytes,
                // The folder's lock shows that no other process has it.
                take_over: true,
                ..OpenOptions::default()
            },
        };
        // It is as hard to guess as a key, so stretching it would add nothing.
        let passphrase = self.identity.secret_text();
        let is_new = !self.exists();
        if is_new {
            self.destroy();
            let stores = [stores::connect(&plan.location)];
            annal_log::create(
                &Env::system(),
                &stores,
                1,
                Settings::default(),
                passphrase.as_bytes(),
                Cost::LEAST,
            )?;
        }
        let founder = annal_fs::Caller::new(0, Access::Stub.group(), Vec::new());
        let session = plan.open_as(passphrase.as_bytes(), &founder, None, None)?;
        if is_new {
            let policy = POLICY.parse().expect("it is well formed");
            session
                .volume
                .writer()?
                .set_policy(policy, Authority::Passphrase)?;
            self.set_mark(true)
                .map_err(|error| Failure::at(self.mark(), error))?;
        }
        Ok((Arc::clone(&session.volume), Box::new(session)))
    }
}

impl Keeper for Folder {
    fn exists(&self) -> bool {
        // One that cannot be looked at must not be taken for none, and replaced.
        self.mark().try_exists().unwrap_or(true)
    }

    fn open(&self) -> std::result::Result<Opened, Refusal> {
        self.open_or_make().map_err(|failure| {
            Refusal::denial(
                format!("the pinned folders in {} cannot be opened: {}", self.path.display(), failure.cause()),
                "see whether that disk is full; moving the folder away gives up what it has not sent",
            )
        })
    }

    fn destroy(&self) {
        if self.set_mark(false).is_ok() {
            for name in ["store", "state"] {
                let _ = std::fs::remove_dir_all(self.path.join(name));
            }
        }
    }

    fn release(&self) {
        let _ = self.locked.unlock();
    }

    fn show_size(&self, bytes: u64) -> String {
        annal_api::text::show_size(bytes)
    }
}

//! Changes that the server is slow to take, sealed on the local disk for the next mount.
//!
//! That mount goes on with the session, so the server still knows which of them it has made. Writing
//! each change as it comes was rejected: nearly all are in the stores a moment later, and a sync must
//! wait for that anyway.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use annal_env::Env;
use annal_env::sync::Mutex;
use annal_seal::{Keyring, Kind, Secret, VolumeId};
use annal_wire::{Numbered, decode, encode};
use serde::{Deserialize, Serialize};

use crate::{Address, Options, Remote};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How many looks may find a change waiting. A server that keeps up has it sooner.
const LOOKS_WAITED: u32 = 6;
const FILE: &str = "changes";

#[derive(Serialize, Deserialize)]
struct Unsent {
    volume: Option<[u8; 16]>,
    session: u128,
    /// The number before the first.
    durable: u64,
    changes: Vec<Numbered>,
    parked: Vec<Numbered>,
}

pub struct Journal {
    remote: Arc<Remote>,
    keys: Keyring,
    folder: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// While the folder exists. Its lock keeps other mounts from taking it.
    locked: Option<File>,
    /// Of the queue that has been written.
    version: Option<[u64; 4]>,
    /// A change that is being watched, and how many looks have found it waiting.
    watched: (u64, u32),
}

fn lock(folder: &Path) -> io::Result<File> {
    let file = File::open(folder)?;
    file.try_lock()?;
    Ok(file)
}

impl Journal {
    /// Its client goes on where an earlier mount of the same view has ended with changes unsent. If the mount
    /// `needs_server`, those wait for a later one while that cannot take them.
    pub fn open(
        parent: &Path,
        address: &Address,
        needs_server: bool,
        options: Options,
    ) -> Arc<Self> {
        let secret = Secret::derived_from(address.identity.seed(), "annal 2 client journal");
        let view = &address.view;
        let same = (
            &address.volume,
            &address.token,
            &view.branch,
            &view.at,
            view.read_only,
            view.numeric_owners,
        );
        let hash = secret.hash(&encode(&same));
        let start = format!(
            "{:032x}-",
            u128::from_le_bytes(*hash.first_chunk().expect("a hash is longer"))
        );
        let keys = Keyring::new(VolumeId([0; 16]), vec![secret], Env::system());
        let left = fs::read_dir(parent).into_iter().flatten().flatten();
        let left = left.filter(|entry| {
            entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(start.as_bytes())
        });
        let resumed = left.filter_map(|entry| {
            let locked = lock(&entry.path()).ok()?;
            let sealed = fs::read(entry.path().join(FILE)).ok()?;
            let unsent = decode::<Unsent>(&keys.open_whole(Kind::Cached, &sealed).ok()?)?;
            let takes_them = || {
                let welcome = address.connect(None).map(|(_, welcome)| welcome);
                welcome.is_ok_and(|welcome| {
                    !welcome.read_only && Some(welcome.volume) == unsent.volume
                })
            };
            (!needs_server || takes_them()).then_some((locked, unsent))
        });
        let (locked, unsent) = { resumed }.next().unzip();
        let session = unsent.as_ref().map_or_else(
            || u128::from_le_bytes(options.env.random()),
            |unsent| unsent.session,
        );
        let remote = Remote::in_session(options, session);
        if let Some(unsent) = unsent {
            let mut state = remote.state.lock();
            address.expect(unsent.volume);
            state.volume = unsent.volume;
            state.queue.resume(unsent.durable, unsent.changes);
            state.parked.resume(unsent.parked);
        }
        let journal = Arc::new(Self {
            folder: parent.join(format!("{start}{session:032x}")),
            remote,
            keys,
            state: Mutex::new(State {
                locked,
                ..State::default()
            }),
        });
        let looking = Arc::downgrade(&journal);
        std::thread::spawn(move || {
            while looking
                .upgrade()
                .inspect(|journal| journal.look())
                .is_some()
            {
                std::thread::sleep(LOOK_EVERY);
            }
        });
        journal
    }

    pub fn remote(&self) -> &Arc<Remote> {
        &self.remote
    }

    /// Writes or removes it, as is due. Call it before the session is left, since that takes away what
    /// keeps a change from being made twice.
    pub fn look(&self) {
        let mut own = self.state.lock();
        let mut state = self.remote.state.lock();
        let queue = &state.queue;
        let version = [
            queue.last_change,
            queue.pending_bytes(),
            state.parked.bytes,
            state.losses.count,
        ];
        own.watched = match own.watched {
            (number, looks) if number > queue.durable => (number, looks + 1),
            _ => (queue.last_change, 0),
        };
        let is_late = !state.link.is_up || own.watched.1 >= LOOKS_WAITED || state.parked.bytes > 0;
        let is_outdated = !is_late && own.version.is_some_and(|[last, ..]| last <= queue.durable);
        let done = if queue.pending_bytes() + state.parked.bytes == 0 || is_outdated {
            drop(state);
            self.remove(&mut own)
        } else if is_late && own.version != Some(version) {
            let unsent = Unsent {
                volume: state.volume,
                session: self.remote.session,
                durable: queue.durable,
                parked: state.parked.changes().cloned().collect(),
                changes: state
                    .queue
                    .from(0)
                    .map(|numbered| numbered.clone())
                    .collect(),
            };
            drop(state);
            self.write(&mut own, &unsent)
                .map(|()| own.version = Some(version))
        } else {
            Ok(())
        };
        if let Err(error) = done {
            tracing::warn!("cannot keep the unsent changes on this machine: {error}");
        }
    }

    fn write(&self, own: &mut State, unsent: &Unsent) -> io::Result<()> {
        if own.locked.is_none() {
            fs::create_dir_all(&self.folder)?;
            own.locked = Some(lock(&self.folder)?);
        }
        let draft = self.folder.join("draft");
        let mut file = File::create(&draft)?;
        file.write_all(&self.keys.seal_whole(Kind::Cached, &encode(unsent)))?;
        file.sync_all()?;
        fs::rename(draft, self.folder.join(FILE))?;
        self.sync_folders(0)
    }

    fn remove(&self, own: &mut State) -> io::Result<()> {
        own.version = None;
        if let Some(_locked) = own.locked.take() {
            fs::remove_dir_all(&self.folder)?;
            self.sync_folders(1)?;
        }
        Ok(())
    }

    fn sync_folders(&self, skipped: usize) -> io::Result<()> {
        let mut folders = self.folder.ancestors().take(4).skip(skipped);
        folders.try_for_each(|folder| File::open(folder)?.sync_all())
    }
}

//! Write locks. They bind only other WebDAV clients, and end with the server.

use std::time::{Duration, Instant};

use annal_fs::Errno;

use super::{Call, announce, href, is_within, xml};
use crate::message::{Problem, Reply, Result};

const LONGEST: Duration = Duration::from_secs(3600);
const MAX_LOCKS: usize = 4096;
const LOCKS_PER_USER: usize = 512;
const MAX_OWNER_BYTES: usize = 1024;
pub const SUPPORTED: &str = "<D:lockentry><D:lockscope><D:exclusive/></D:lockscope><D:locktype><D:write/></D:locktype></D:lockentry>\
    <D:lockentry><D:lockscope><D:shared/></D:lockscope><D:locktype><D:write/></D:locktype></D:lockentry>";

#[derive(Clone)]
pub struct Lock {
    pub token: String,
    place: Vec<u8>,
    user: String,
    /// What the client says of itself, as XML.
    owner: String,
    is_shared: bool,
    is_deep: bool,
    ends: Instant,
}

/// How far a change goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Itself,
    /// And all that is below it.
    Tree,
    /// That, and its name in its folder.
    Name,
}

#[derive(Default)]
pub struct Locks(Vec<Lock>);

impl Locks {
    pub fn on<'a>(&'a self, place: &'a [u8], reach: Reach) -> impl Iterator<Item = &'a Lock> {
        let now = Instant::now();
        let folder = &place[..place.iter().rposition(|byte| *byte == b'/').unwrap_or(0)];
        self.0
            .iter()
            .filter(move |lock| lock.ends > now)
            .filter(move |lock| {
                lock.place == place
                    || (lock.is_deep && is_within(place, &lock.place))
                    || (reach != Reach::Itself && is_within(&lock.place, place))
                    || (reach == Reach::Name && lock.place == folder)
            })
    }

    pub fn end_within(&mut self, place: &[u8]) {
        self.0.retain(|lock| !is_within(&lock.place, place));
    }

    /// Those that bear on a tree, for a listing that goes on without this table.
    pub fn near(&self, place: &[u8]) -> Self {
        Self(self.on(place, Reach::Tree).cloned().collect())
    }
}

impl Lock {
    /// `root` is the place of the reader's root. They are told nothing of what is above it.
    pub fn describe(&self, volume: &str, root: &[u8]) -> String {
        let inside = self.place.strip_prefix(root);
        format!(
            "<D:activelock><D:locktype><D:write/></D:locktype><D:lockscope><D:{}/></D:lockscope><D:depth>{}</D:depth>{}\
            <D:timeout>Second-{:.0}</D:timeout><D:locktoken><D:href>{}</D:href></D:locktoken>\
            <D:lockroot><D:href>{}</D:href></D:lockroot></D:activelock>",
            if self.is_shared {
                "shared"
            } else {
                "exclusive"
            },
            if self.is_deep { "infinity" } else { "0" },
            if inside.is_some() { &self.owner } else { "" },
            self.ends
                .saturating_duration_since(Instant::now())
                .as_secs_f64(),
            self.token,
            href(volume, inside.unwrap_or_default(), false),
        )
    }
}

fn locked() -> Problem {
    Problem::new(
        423,
        "someone has locked it",
        "try again when they have closed it, or within an hour",
    )
}

impl Call<'_, '_> {
    /// A token counts only from whoever took the lock, since anyone can read it.
    pub(super) fn require_unlocked(
        &self,
        path: &[u8],
        reach: Reach,
        tokens: &[String],
    ) -> Result<()> {
        let locks = self.shared.locks.lock();
        let place = self.place(path);
        let user = self.door.user();
        let is_own = |lock: &Lock| lock.user == user && tokens.contains(&lock.token);
        let is_shared_with = |lock: &Lock| {
            let common = if is_within(&lock.place, &place) {
                &lock.place
            } else {
                &place
            };
            lock.is_shared
                && locks
                    .on(common, Reach::Itself)
                    .chain(locks.on(&lock.place, Reach::Itself))
                    .any(is_own)
        };
        if locks
            .on(&place, reach)
            .all(|lock| is_own(lock) || is_shared_with(lock))
        {
            Ok(())
        } else {
            Err(locked())
        }
    }

    fn granted(&self, status: u16, lock: &Lock) -> Reply {
        let described = lock.describe(self.door.volume(), &self.door.place());
        let text = format!(
            "{}<D:prop xmlns:D=\"DAV:\"><D:lockdiscovery>{described}</D:lockdiscovery></D:prop>\n",
            xml::START
        );
        Reply::new(status).whole(xml::TYPE, text)
    }
}

pub fn lock(call: &mut Call) -> Result<Reply> {
    let text = xml::body(call.request)?;
    let _turn = call.take_turn(&call.path);
    let seconds = call.request.header("timeout").and_then(|all| {
        all.split(',')
            .find_map(|one| one.trim().strip_prefix("Second-")?.parse().ok())
    });
    let ends = Instant::now() + seconds.map_or(LONGEST, Duration::from_secs).min(LONGEST);
    let place = call.place(&call.path);
    let user = call.door.user();
    let slot = (!call.path.is_empty())
        .then(|| call.slot(&call.path))
        .transpose()?;
    let found = slot
        .as_ref()
        .map_or(Some(call.tree.root()?.attributes), |slot| {
            Some(slot.found.as_ref()?.attributes)
        });
    let tokens = call.require_conditions(found.as_ref())?;
    if text.is_empty() {
        let mut locks = call.shared.locks.lock();
        let own = locks
            .on(&place, Reach::Itself)
            .find(|lock| lock.user == user && tokens.contains(&lock.token));
        let renewed = Lock {
            ends,
            ..own.ok_or_else(super::conditions::failed)?.clone()
        };
        for lock in locks
            .0
            .iter_mut()
            .filter(|lock| lock.token == renewed.token)
        {
            lock.ends = ends;
        }
        return Ok(call.granted(200, &renewed));
    }
    let document = xml::parse(&text, "lockinfo")?;
    let scope = xml::child(document.root_element(), "lockscope")
        .ok_or_else(|| Problem::malformed("the lock has no scope"))?;
    let owner = xml::child(document.root_element(), "owner")
        .map(xml::standalone)
        .unwrap_or_default();
    let random = u128::from_le_bytes(annal_env::Env::system().random());
    let digits = format!("{random:032x}");
    let token = format!(
        "opaquelocktoken:{}",
        [0..8, 8..12, 12..16, 16..20, 20..32]
            .map(|part| &digits[part])
            .join("-")
    );
    let is_shared = xml::child(scope, "shared").is_some();
    let is_deep = call.is_deep()?;
    let lock = Lock {
        token,
        place,
        user,
        owner,
        is_shared,
        is_deep,
        ends,
    };

    let require_room = |locks: &mut Locks| {
        locks.0.retain(|lock| lock.ends > Instant::now());
        let own = locks
            .0
            .iter()
            .filter(|other| other.user == lock.user)
            .count();
        if locks.0.len() >= MAX_LOCKS || own >= LOCKS_PER_USER || lock.owner.len() > MAX_OWNER_BYTES
        {
            let cause = format!(
                "a token has at most {LOCKS_PER_USER} locks, each with an owner of \
                 {MAX_OWNER_BYTES} bytes"
            );
            return Err(Problem::new(507, cause, "close some files"));
        }
        let mut others = locks.on(
            &lock.place,
            if is_deep { Reach::Tree } else { Reach::Itself },
        );
        if others.all(|other| other.is_shared && is_shared) {
            Ok(())
        } else {
            Err(locked())
        }
    };
    require_room(&mut call.shared.locks.lock())?;
    // Only someone who could change it may keep others from that.
    match (found, &slot) {
        (Some(found), _) if super::is_shown(found.kind) => call.tree.require_writable(&found)?,
        (None, Some(slot)) => {
            call.require_unlocked(&call.path, Reach::Name, &tokens)?;
            call.tree
                .create(slot.folder.node(), Some(&slot.name), 0o644)?;
            announce(&call.tree, slot.folder.node(), &slot.name);
        }
        _ => return Err(Errno::EXIST.into()),
    }
    let mut locks = call.shared.locks.lock();
    require_room(&mut locks).map(|()| locks.0.push(lock.clone()))?;
    Ok(call
        .granted(if found.is_some() { 200 } else { 201 }, &lock)
        .with("lock-token", format!("<{}>", lock.token)))
}

pub fn unlock(call: &Call) -> Result<Reply> {
    let token = call
        .request
        .header("lock-token")
        .ok_or_else(|| Problem::malformed("it names no lock"))?
        .trim_matches(['<', '>']);
    let mut locks = call.shared.locks.lock();
    let place = call.place(&call.path);
    let is_own = locks
        .on(&place, Reach::Itself)
        .find(|lock| lock.token == token)
        .map(|lock| lock.user == call.door.user());
    match is_own {
        None => {
            return Err(Problem::new(
                409,
                "it has no such lock",
                "it may have ended by itself",
            ));
        }
        Some(false) => return Err(Problem::new(403, "the lock is someone else's", "ask them")),
        Some(true) => locks.0.retain(|lock| lock.token != token),
    }
    Ok(Reply::new(204))
}

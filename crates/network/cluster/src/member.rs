//! One server's part in a cluster: its lease, and its copy of the map.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use annal_env::Env;
use parking_lot::{Condvar, Mutex};

use crate::map::PREFIX;
use crate::{Error, Etcd, Map, Node, Place, Result, plan};

/// How long after a server's last word its volumes pass to others.
const LEASE: Duration = Duration::from_secs(6);
/// The server itself counts this much from when it *sent* that word, so it stops first even if its
/// clock is slow.
const TRUSTED_FOR: Duration = Duration::from_secs(5);
const RENEW_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Asking for the revision is cheap, and unlike a watch it cannot fall silent unnoticed.
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// However many ask for a fresh map.
const LOOK_AT_MOST_EVERY: Duration = Duration::from_millis(10);

/// A stretch of time in which a server has been sure of its lease without a break.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenure {
    pub lease: i64,
    breaks: u64,
}

pub struct Member {
    pub name: String,
    pub etcd: Etcd,
    env: Env,
    state: Mutex<State>,
    changed: Condvar,
}

/// The map, and the plan that follows from it.
type MapAndPlan = Arc<(Map, BTreeMap<String, Place>)>;

#[derive(Default)]
struct State {
    node: Node,
    tenure: Tenure,
    /// By the clock that runs during sleep.
    sure_until: Duration,
    has_left: bool,
    view: MapAndPlan,
    /// Counts of the looks at etcd that have been asked for, have begun, and have worked.
    wanted: u64,
    begun: u64,
    done: u64,
    /// When a follower was last seen to have readers of a volume. It may have been this server,
    /// before it took over.
    readers_seen: BTreeMap<String, Instant>,
}

impl Member {
    /// Waits for the lease of a server of that name which has just died.
    pub fn join(etcd: Etcd, name: &str, node: Node) -> Result<Arc<Self>> {
        let state = Mutex::new(State {
            node,
            ..State::default()
        });
        let member = Arc::new(Self {
            name: name.into(),
            etcd,
            env: Env::system(),
            state,
            changed: Condvar::new(),
        });
        match member.enrol() {
            Err(Error::NameTaken(_)) => member.enrol_after_namesake()?,
            enrolled => enrolled?,
        }
        while let Err(error) = member.look() {
            if !matches!(error, Error::Unreachable(_))
                || member.env.uptime() > member.state.lock().sure_until
            {
                return Err(error);
            }
            std::thread::sleep(RETRY_AFTER);
        }
        let renewing = member.clone();
        let looking = member.clone();
        std::thread::spawn(move || renewing.keep_lease());
        std::thread::spawn(move || looking.keep_looking());
        Ok(member)
    }

    /// No lease ends while etcd has no leader, and each new one renews them all. So only time under
    /// one leader counts.
    fn enrol_after_namesake(&self) -> Result<()> {
        let mut term = None;
        let mut since = Instant::now();
        loop {
            std::thread::sleep(LOOK_EVERY);
            let now = self.etcd.term(PREFIX).ok();
            if now != std::mem::replace(&mut term, now) {
                since = Instant::now();
            }
            match self.enrol() {
                Err(Error::NameTaken(_)) if since.elapsed() < LEASE + 3 * RENEW_EVERY => {}
                Err(Error::Unreachable(_)) => since = Instant::now(),
                enrolled => return enrolled,
            }
        }
    }

    fn enrol(&self) -> Result<()> {
        let map = Map::read(&self.etcd)?;
        let node = self.state.lock().node.clone();
        if let Some((other, _)) = map.nodes.iter().find(|(_, other)| other.key != node.key) {
            return Err(Error::OtherIdentity(other.clone()));
        } else if map.nodes.contains_key(&self.name) {
            return Err(Error::NameTaken(self.name.clone()));
        }
        let sent = self.env.uptime();
        let lease = self.etcd.grant(LEASE)?;
        let added = Map::add_node(&self.etcd, &self.name, &node, lease);
        if added != Ok(true) {
            let _it_ends_by_itself = self.etcd.revoke(lease);
            return Err(added.err().unwrap_or(Error::NameTaken(self.name.clone())));
        }
        let mut state = self.state.lock();
        state.tenure = Tenure { lease, breaks: 0 };
        state.sure_until = sent + TRUSTED_FOR;
        Ok(())
    }

    fn renew(&self) -> Result<()> {
        let sent = self.env.uptime();
        let lease = self.state.lock().tenure.lease;
        let is_kept = self.etcd.renew(lease)?;
        let mut state = self.state.lock();
        if state.has_left {
            return Ok(());
        } else if !is_kept {
            state.sure_until = Duration::ZERO;
            drop(state);
            return self.enrol().inspect(|()| {
                tracing::warn!("this server's lease had ended, and it has joined again")
            });
        }
        state.tenure.breaks += u64::from(self.env.uptime() >= state.sure_until);
        state.sure_until = sent + TRUSTED_FOR;
        Ok(())
    }

    fn keep_lease(&self) {
        let mut is_failing = false;
        while !self.state.lock().has_left {
            std::thread::sleep(if is_failing { RETRY_AFTER } else { RENEW_EVERY });
            let renewed = self.renew();
            match (
                &renewed,
                std::mem::replace(&mut is_failing, renewed.is_err()),
            ) {
                (Err(error), false) => tracing::warn!("cannot renew this server's lease: {error}"),
                (Ok(()), true) => tracing::info!("etcd answers again"),
                _ => {}
            }
        }
    }

    fn look(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.begun += 1;
        let number = state.begun;
        let known = state.view.clone();
        drop(state);
        let view = if self.etcd.revision(PREFIX)? == known.0.revision {
            known
        } else {
            Map::read(&self.etcd)
                .map(|map| (plan(&map), map))
                .map(|(plan, map)| Arc::new((map, plan)))?
        };
        let mut state = self.state.lock();
        let now = Instant::now();
        if let Some(own) = view
            .0
            .nodes
            .get(&self.name)
            .filter(|own| own.lease == state.tenure.lease)
        {
            state.node.is_draining = own.is_draining;
        }
        state
            .readers_seen
            .extend(view.0.readers.keys().map(|volume| (volume.clone(), now)));
        state
            .readers_seen
            .retain(|volume, _| view.0.volumes.contains_key(volume));
        state.view = view;
        state.done = number;
        self.changed.notify_all();
        Ok(())
    }

    fn keep_looking(&self) {
        let mut last_error = None;
        while !self.state.lock().has_left {
            let error = self.look().err();
            // An outage is reported with the lease.
            let is_news = |error: &&Error| {
                !matches!(error, Error::Unreachable(_)) && last_error.as_ref() != Some(*error)
            };
            if let Some(error) = error.as_ref().filter(is_news) {
                tracing::warn!("cannot read the cluster's map: {error}");
            }
            std::thread::sleep(if error.is_some() {
                RETRY_AFTER
            } else {
                LOOK_AT_MOST_EVERY
            });
            last_error = error;
            self.changed.wait_while_for(
                &mut self.state.lock(),
                |state| state.wanted <= state.done,
                LOOK_EVERY,
            );
        }
    }

    /// `None` while another server may be given what this one holds.
    pub fn tenure(&self) -> Option<Tenure> {
        let state = self.state.lock();
        (self.env.uptime() < state.sure_until).then_some(state.tenure)
    }

    /// As last seen.
    pub fn view(&self) -> MapAndPlan {
        self.state.lock().view.clone()
    }

    /// A view that is no older than this call, if etcd gives one in time.
    pub fn fresh_view(&self, patience: Duration) -> Option<MapAndPlan> {
        let mut state = self.state.lock();
        let wanted = state.begun + 1;
        state.wanted = wanted;
        self.changed.notify_all();
        self.changed
            .wait_while_for(&mut state, |state| state.done < wanted, patience);
        (state.done >= wanted).then(|| state.view.clone())
    }

    /// Returns once the map is at another revision, or after `patience`.
    pub fn await_change(&self, from: &Map, patience: Duration) {
        self.changed.wait_while_for(
            &mut self.state.lock(),
            |state| state.view.0.revision == from.revision,
            patience,
        );
    }

    /// Whether a follower may have had readers of a volume in the last `span`. In doubt, it has.
    pub fn has_readers_elsewhere(&self, volume: &str, span: Duration) -> bool {
        self.fresh_view(RENEW_EVERY).is_none()
            || self
                .state
                .lock()
                .readers_seen
                .get(volume)
                .is_some_and(|seen| seen.elapsed() < span)
    }

    /// Gives up all that it holds at once, so call it only when nothing is being served.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        state.has_left = true;
        state.sure_until = Duration::ZERO;
        let lease = state.tenure.lease;
        drop(state);
        let _it_ends_by_itself = self.etcd.revoke(lease);
    }
}

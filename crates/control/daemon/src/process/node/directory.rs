//! What a client that names a volume gets: the volume, the holder's address, or a reason to try
//! again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use annal_server::{Directory, Served};
use annal_wire::{Hello, MAX_SERVERS, Refusal};

use super::{Desk, Node, held};

/// Well within the time that a client gives a handshake.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// Each has a thread, and nobody has been let in yet.
const MAX_WAITING: usize = 1024;

pub struct Front {
    node: Arc<Node>,
    /// Each client that waits has a clone.
    waiting: Arc<()>,
}

impl Front {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            waiting: Arc::default(),
        }
    }

    /// Asks the keeper, and waits a moment for `answer` to have one.
    fn ask<T>(
        &self,
        volume: &str,
        note: impl FnOnce(&mut Desk),
        answer: impl Fn(&Desk) -> Option<T>,
    ) -> Option<T> {
        let node = &self.node;
        let mut desks = self.node.desks.lock();
        node.ring(&mut desks, volume, note);
        let answered = |desks: &super::Desks| desks.by_volume.get(volume).and_then(&answer);
        node.changed.wait_while_for(
            &mut desks,
            |desks| answered(desks).is_none(),
            LOOK_AGAIN_AFTER,
        );
        answered(&desks)
    }

    fn ask_writer(&self, hello: &Hello) -> Option<Result<Arc<Served>, Refusal>> {
        let note = |desk: &mut Desk| {
            desk.asked = Some(Instant::now());
            desk.asked_to_mount = hello.session.and(desk.asked).or(desk.asked_to_mount);
        };
        self.ask(&hello.volume, note, |desk| {
            desk.served
                .clone()
                .filter(|served| served.volume.log().is_writable())
                .map(Ok)
                .or(desk.refusal.clone().map(Err))
        })
    }

    /// Its answer is `None` if the holder should take the client after all.
    fn ask_follower(&self, hello: &Hello, arrived: Instant) -> Option<Option<Arc<Served>>> {
        let note = |desk: &mut Desk| desk.asked_to_read = desk.asked_to_read.max(Some(arrived));
        let answer = self.ask(&hello.volume, note, |desk| match &desk.served {
            Some(served) if desk.caught_up >= Some(arrived) => Some(Some(served.clone())),
            _ => desk.refusal.as_ref().map(|_| None),
        })?;
        // A session that began at the holder is awaited there.
        let is_awaited = |served: &Served| {
            hello
                .session
                .and_then(|id| served.volume.team().session(id))
                .is_some_and(|record| record.is_active)
        };
        let is_sent_on = |served: &Served| hello.session.is_some_and(|id| served.must_send_on(id));
        Some(answer.filter(|served| !is_awaited(served) && !is_sent_on(served)))
    }
}

impl Directory for Front {
    fn find(&self, hello: &Hello) -> Result<Option<Arc<Served>>, Refusal> {
        let member = &self.node.member;
        let volume = &hello.volume;
        let arrived = Instant::now();
        let waiting = self.waiting.clone();
        if Arc::strong_count(&waiting) > MAX_WAITING {
            return Err(Refusal::passing(
                format!("{MAX_WAITING} clients are waiting already"),
                "try again shortly",
            ));
        }
        let mut may_follow =
            hello.session.is_some() && (hello.view.read_only || hello.view.at.is_some());
        let cut_off = || {
            Refusal::passing(
                format!("the server {} has lost touch with etcd", member.name),
                "see whether etcd has a quorum",
            )
        };
        let mut view = member.view();
        let mut is_fresh = false;
        while arrived.elapsed() < ANSWER_WITHIN {
            let map = &view.0;
            let tenure = member.tenure().ok_or_else(cut_off)?;
            if map.volumes.contains_key(volume) && held(map, volume, Some(tenure)).is_some() {
                if let Some(answer) = self.ask_writer(hello) {
                    return answer.map(Some);
                }
            } else if !std::mem::replace(&mut is_fresh, true) {
                // With an old map, two servers could each name the other.
                member.fresh_view(ANSWER_WITHIN).ok_or_else(cut_off)?;
            } else if !map.volumes.contains_key(volume) {
                return Ok(None);
            } else if may_follow {
                match self.ask_follower(hello, arrived) {
                    Some(Some(served)) => return Ok(Some(served)),
                    answer => may_follow = answer.is_none(),
                }
            } else if let Some((name, node)) = map
                .holders
                .get(volume)
                .and_then(|holder| map.nodes.get_key_value(&holder.node))
                && *name != member.name
            {
                let cause = format!(
                    "the volume is held by the server {name}, which does not answer at {}",
                    node.address
                );
                let refusal = Refusal::passing(
                    cause,
                    "check that clients can reach that address; `serve --advertise` sets it",
                );
                return Err(Refusal {
                    holder: Some(node.address.clone()),
                    ..refusal
                });
            } else {
                member.await_change(map, LOOK_AGAIN_AFTER);
            }
            view = member.view();
        }
        let is_opening = self
            .node
            .desks
            .lock()
            .by_volume
            .get(volume)
            .is_some_and(|desk| desk.has_room);
        let cause = if is_opening {
            "the volume is being opened"
        } else {
            "the volume is passing to another server"
        };
        Err(Refusal {
            is_opening,
            ..Refusal::passing(cause, "see `annal cluster status`")
        })
    }

    fn servers(&self) -> Vec<String> {
        self.node
            .member
            .view()
            .0
            .nodes
            .values()
            .take(MAX_SERVERS)
            .map(|node| node.address.clone())
            .collect()
    }
}

//! Acting on what the server says.

use std::time::Duration;

use annal_fs::{Errno, NodeId, Stale};
use annal_wire::{Change, Fact, LEASE_TERM, Refusal, ToClient};
use foldhash::HashSet;

use crate::blocks::BLOCK_BYTES;
use crate::recalls::Recall;
use crate::state::State;

/// A change that the server's stores fail is tried for this long.
const RETRY_FOR: Duration = Duration::from_secs(60);

/// Over a link quicker than this, only the start of a file is worth keeping on the disk.
const NEAR: (Duration, u64) = (Duration::from_millis(3), 8);

impl State {
    fn learn(&mut self, fact: Fact, after: u64) {
        match fact {
            Fact::Node(fact) => {
                self.wrote_at = fact
                    .is_exclusive
                    .then(|| self.env.uptime())
                    .or(self.wrote_at);
                if fact.is_exclusive {
                    self.begin_turn(fact.attributes.node);
                }
                self.cache.learn_node(*fact, after);
            }
            Fact::Entry {
                folder,
                name,
                found,
            } => self.cache.learn_entry(folder, &name, found, after),
            Fact::Listed(folder) => self.cache.learn_listed(folder, after),
            Fact::CaughtUp {
                folder,
                since,
                entries,
            } => {
                let changed = entries
                    .into_iter()
                    .map(|(name, found)| (name.into_vec(), found))
                    .collect();
                self.catch_up(folder, since, changed, after);
            }
            Fact::Outlined(folder) => _ = self.cache.outlined.insert(folder),
            Fact::Data {
                node,
                offset,
                bytes,
            } => {
                let Some(node) = self
                    .cache
                    .nodes
                    .get(&node)
                    .filter(|node| after >= node.changed_at)
                else {
                    return;
                };
                let Some(fact) = node
                    .fact
                    .as_ref()
                    .filter(|_| offset.is_multiple_of(BLOCK_BYTES))
                else {
                    return;
                };
                for (number, block) in
                    (offset / BLOCK_BYTES..).zip(bytes.chunks(BLOCK_BYTES as usize))
                {
                    if block.len() as u64
                        != fact
                            .attributes
                            .size
                            .saturating_sub(number * BLOCK_BYTES)
                            .min(BLOCK_BYTES)
                    {
                        return;
                    }
                    let tag = fact
                        .content_tag
                        .filter(|_| number < NEAR.1 || self.link.round_trip > NEAR.0);
                    if let Some((disk, tag)) = self.disk.as_ref().zip(tag) {
                        disk.put((tag, number), block);
                    }
                    self.blocks
                        .insert((node.generation, number), block.to_vec());
                }
            }
        }
    }

    fn note_failure(&mut self, number: u64, errno: Errno) {
        let now = self.env.uptime();
        let Some(failed) = self
            .queue
            .from(number)
            .next()
            .filter(|failed| failed.number == number)
        else {
            return;
        };
        let is_aside = failed.aside.is_some();
        let is_of_a_file = failed.change.nodes().next().is_some();
        let is_hopeless = now > *self.losses.failing_since.get_or_insert(now) + RETRY_FOR;
        if self.queue.awaited.contains_key(&number) && errno != Errno::STALE {
            self.withdraw(number, errno);
        } else if is_aside && is_of_a_file && errno == Errno::NOSPC {
            self.parked.park(&mut self.queue, number, now);
            // A new file must not use up the inode numbers of those that wait.
            self.numbers = 0..0;
        } else if !is_of_a_file
            || errno == Errno::AGAIN
            || ((is_aside || errno == Errno::IO) && !is_hopeless)
        {
            self.queue.is_stalled = true;
        } else if is_aside {
            self.withdraw(number, errno);
            self.losses.withdrawn += 1;
        } else {
            tracing::warn!(
                "a change was refused ({errno}), so it and those after it go to a branch"
            );
            self.set_aside(number);
        }
        self.queue.rewind(number - 1);
    }

    pub fn hear(&mut self, message: ToClient) {
        match message {
            ToClient::Pong {
                clock,
                term_millis,
                usage,
                room_bytes,
            } => {
                let now = self.env.uptime();
                let term = Duration::from_millis(term_millis).min(LEASE_TERM);
                let sent = Duration::from_micros(clock).min(now);
                // The fifth that is left covers a clock that runs slow, and the time that it takes
                // to notice.
                self.link.leases_end = sent + term * 4 / 5;
                self.link.has_lapsed = false;
                self.link.round_trip = self.link.round_trip.min(now - sent);
                self.usage = usage;
                self.room_bytes = room_bytes;
            }
            ToClient::Answer { after, facts, end } => {
                if after >= self.floor {
                    for fact in facts {
                        self.learn(fact, after);
                    }
                }
                let Some(end) = end else { return };
                for block in self.link.groups.remove(&end.tag).iter().flatten() {
                    self.link.fetching.remove(block);
                }
                self.link
                    .awaited
                    .entry(end.tag)
                    .and_modify(|answer| *answer = Some(end));
            }
            ToClient::Applied {
                number,
                room_bytes,
                failed,
                has_recalls,
            } => {
                self.link.has_caused_recalls = has_recalls;
                self.room_bytes = room_bytes;
                if number > self.queue.applied && failed.is_none() {
                    self.losses.failing_since = None;
                }
                self.queue.note_applied(number);
                if let Some((number, failure)) = &failed {
                    self.note_failure(*number, (*failure).into());
                }
            }
            ToClient::Durable(Ok(number)) => self.queue.note_durable(number),
            ToClient::Durable(Err(failure)) => self.queue.note_sync_failed(failure.into()),
            ToClient::Recall {
                id,
                nodes,
                stays_shared,
                names_changed,
            } => {
                self.note_recall(Recall {
                    id,
                    nodes,
                    stays_shared,
                    names_changed,
                });
            }
            ToClient::SetAside { branches, dropped } => {
                self.losses.branches = branches;
                self.losses.dropped = dropped;
            }
            ToClient::Surplus(folder, name) => self.report(Stale::Name(folder, name.into_vec())),
            ToClient::Refused(refusal) => self.note_refusal(refusal),
            ToClient::NotReclaimed(nodes) => {
                let made = |numbered: &mut annal_wire::Numbered| match numbered.change {
                    Change::Make { node, .. } => Some(node),
                    _ => None,
                };
                let to_be_made: HashSet<NodeId> = self
                    .queue
                    .from(self.queue.applied + 1)
                    .filter_map(made)
                    .collect();
                for node in nodes.into_iter().filter(|node| !to_be_made.contains(node)) {
                    let Some(file) = self.open.get_mut(&node) else {
                        continue;
                    };
                    file.is_spoilt = true;
                    self.losses.nodes.insert(node);
                    self.report(Stale::Node(node));
                }
            }
        }
    }

    pub fn note_refusal(&mut self, refusal: Refusal) {
        if self.link.refusal.as_ref() != Some(&refusal) && !self.queue.is_resident {
            tracing::warn!("{}", refusal.cause);
        }
        if refusal.is_denial && !self.cache.nodes.is_empty() {
            self.give_up();
        }
        self.link.refusal = Some(refusal);
    }
}

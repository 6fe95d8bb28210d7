//! Verifying what the stores hold, and writing again what is wrong.

use std::sync::Arc;

use crate::label::{Name, Sealed};
use crate::members::Member;
use crate::recover::{Chain, Scanner};
use crate::{Error, Fault, Inspection, Log, Result, Spread};

impl Log {
    /// Reads every shard in full, and rebuilds the object so that `authentic` accepts it.
    pub fn inspect(&self, spread: &Spread, authentic: &dyn Fn(&[u8]) -> bool) -> Inspection {
        let members = self.members();
        let mut is_partial = false;
        let spread = members.as_held(spread).into_owned();
        let mut get = |member: Option<&Arc<Member>>| {
            let member = member.ok_or("its store has left the volume")?;
            let shard = if member.is_readable() {
                member.store.get(&spread.id.name())
            } else {
                Err(annal_store::Error::Failed("its store is away".into()))
            };
            is_partial |= matches!(
                shard,
                Err(annal_store::Error::Failed(_) | annal_store::Error::Gone)
            );
            shard.map_err(|cause| cause.to_string())
        };
        let shards: Vec<_> = members.holders(&spread).map(&mut get).collect();
        let without = |liar: Option<usize>| {
            let trusted = shards.iter().enumerate().map(|(index, shard)| {
                shard
                    .as_deref()
                    .ok()
                    .filter(|_| liar != Some(index))
                    .unwrap_or_default()
            });
            spread.assemble(&trusted.collect::<Vec<_>>())
        };
        let liars = (0..shards.len()).filter(|_| spread.has_spare()).map(Some);
        let mut object = [None]
            .into_iter()
            .chain(liars)
            .map(without)
            .find(|object| authentic(object));
        if object.is_none() && !members.copies.is_empty() {
            match self.complete_from_copies(&spread, without(None).into(), authentic) {
                Ok(completed) => object = completed,
                Err(_) => is_partial = true,
            }
        }
        Inspection {
            object,
            is_partial,
            spread,
            shards,
        }
    }

    /// The shards that are not as they were written, each with what is wrong.
    fn faulty_shards(&self, inspection: &Inspection) -> Vec<(usize, String)> {
        let spread = &inspection.spread;
        let volume = self.keys.volume();
        let expected = inspection
            .object
            .as_ref()
            .map(|object| spread.encode(object));
        let is_right = |index: usize, shard: &[u8]| match &expected {
            Some(expected) => {
                shard.strip_prefix(&spread.front(volume, index, &expected[index])[..])
                    == Some(&expected[index])
            }
            None => spread.is_sound(volume, index, shard),
        };
        let problem = |(index, shard): (usize, &std::result::Result<Vec<u8>, String>)| match shard {
            Ok(shard) => (!is_right(index, shard)).then(|| (index, "it is damaged".into())),
            Err(problem) => Some((index, problem.clone())),
        };
        let faulty: Vec<_> = inspection
            .shards
            .iter()
            .enumerate()
            .filter_map(problem)
            .collect();
        if faulty.is_empty() && expected.is_none() {
            vec![(0, "it does not pass authentication".into())]
        } else {
            faulty
        }
    }

    /// The faults that an inspection found, each with whether it has been put right, which needs
    /// `repair`.
    pub fn mend(&self, inspection: &Inspection, repair: bool) -> Result<Vec<(Fault, bool)>> {
        let members = self.members();
        let spread = &inspection.spread;
        let faulty = self.faulty_shards(inspection);
        let holder = |index: &usize| members.numbered(spread.holders[*index]);
        let mut mended = Vec::new();
        if let Some(object) = inspection
            .object
            .as_ref()
            .filter(|_| repair && !faulty.is_empty())
        {
            self.writer()?;
            let asked = faulty
                .iter()
                .filter_map(|(index, _)| holder(index))
                .filter(|member| member.is_up())
                .cloned()
                .collect();
            mended = members.on_each(asked, 1, self.shard_writer(spread, object));
        }
        let report = |(index, problem)| {
            let location = holder(&index)
                .map_or("a former store", |member| member.store.location())
                .into();
            let is_mended = mended
                .iter()
                .any(|(member, ())| member.entry.number == spread.holders[index]);
            (
                Fault {
                    location,
                    object: spread.id.name(),
                    problem,
                },
                is_mended,
            )
        };
        Ok(faulty.into_iter().map(report).collect())
    }

    /// A cheaper look than an inspection: whether the shards in folders, and those in S3 if asked,
    /// match their checksums.
    pub fn looks_sound(&self, spread: &Spread, remote_too: bool) -> bool {
        let members = self.members();
        let spread = members.as_held(spread);
        members.holders(&spread).enumerate().all(|(index, member)| {
            let member = member
                .filter(|member| member.is_readable() && (remote_too || member.store.is_local()));
            member.is_none_or(|member| {
                member
                    .store
                    .get(&spread.id.name())
                    .is_ok_and(|shard| spread.is_sound(self.keys.volume(), index, &shard))
            })
        })
    }

    /// Writes the label again to every store that is up.
    pub fn rewrite_labels(&self) -> Result<()> {
        let members = self.members();
        let label = self.label();
        let keys = self.keys.clone();
        let fence = self.writer()?.clone();
        members
            .on_quorum(move |member| {
                fence
                    .confirm(member)
                    .and_then(|()| label.write(&keys, member))
            })
            .map(drop)
    }

    /// Verifies the labels and the journal in every store.
    pub fn inspect_journal(&self) -> Result<Vec<Fault>> {
        // Holding the journal keeps this writer from adding records that a store would then seem to
        // lack.
        let journal = self.journal.lock();
        let members = self.members();
        let number = self.label().private.number;
        let mut faults = Vec::new();
        journal.await_every_store(&members);
        let chain = Chain::read(&members, &Scanner::new(&self.keys), 1, false);
        drop(journal);
        let mut report = |member: &Member, object: &str, problem: String| {
            faults.push(Fault {
                location: member.store.location().into(),
                object: object.into(),
                problem,
            });
        };
        for member in &members.all {
            if !member.is_readable() {
                report(member, "everything", "the store is away".into());
                continue;
            }
            let name = Name {
                volume: self.keys.volume(),
                store: member.entry.store,
                number,
            };
            for (object, _) in Sealed::faults(&*member.store, name) {
                report(member, &object, "it is damaged or missing".into());
            }
        }
        match chain {
            Err(error @ Error::JournalGap(_)) => {
                report(&members.all[0], "journal", error.to_string())
            }
            chain => {
                let chain = chain?;
                // Another writer's newest records may still be on their way.
                let settled = chain.records.len()
                    - usize::from(self.fence.is_none() && chain.records.len() > 1);
                for (member, holding) in &chain.holdings {
                    let lacking = chain.records[..settled]
                        .iter()
                        .filter(|record| !holding.records.contains(&record.hash))
                        .count();
                    if lacking > 0 {
                        report(
                            member,
                            "journal",
                            format!("{lacking} of its records are damaged or missing"),
                        );
                    }
                }
            }
        }
        Ok(faults)
    }
}

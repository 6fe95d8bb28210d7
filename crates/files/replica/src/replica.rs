//! The client's end: pushing, pulling, and what is unsent.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use annal_branch::{Blueprint, Branch, Branches, Data, Editor};
use annal_engine::Need;
use annal_env::WallNanos;
use annal_env::sync::atomic::AtomicBool;
use annal_env::sync::atomic::Ordering::Relaxed;
use annal_rows::{
    Database, Error, Ino, Inode, MAIN, Origin, ROOT, Result, Seq, Side, View, declined,
};

use crate::differ::Differ;
use crate::download::Download;
use crate::host::{MAX_ROOTS, NUMBERS_GRANTED};
use crate::messages::{Access, Batches, Edit, Pull, Reply, Request};
use crate::sight::Sight;
use crate::steps::{cuts, moments, program_of};

/// Writers are held up for the last push before a pull is taken, if the one before took no longer.
const QUICK_PUSH: std::time::Duration = std::time::Duration::from_secs(1);

/// A connection. Its end gives [`Error::Stopped`].
pub trait Link {
    fn send(&mut self, request: Request) -> Result<()>;
    /// It passes over `News` and `Ping`. Unless it `waits`, it may give `None`.
    fn receive(&mut self, waits: bool) -> Result<Option<Reply>>;
}

/// Called before a pull is taken, with what tells whether that has an inode. If it has something that
/// is being changed without the replica, this returns once the server has all of those changes, and
/// holds up the next for as long as its result lasts.
pub type Switch<'a> = &'a dyn Fn(&dyn Fn(Ino) -> bool) -> Result<Option<Box<dyn Any>>>;

#[derive(Debug, PartialEq, Eq)]
pub enum Pulled {
    /// The replica has the server's present.
    Current,
    /// A program has this file open, and would go on writing what is no longer there.
    Blocked(Ino),
}

pub struct Unsent {
    pub bytes: u64,
    pub since: WallNanos,
}

/// After an error, [`Self::begin`] must be called on a new link. One thread at a time has a link.
pub struct Replica {
    branches: Arc<Branches>,
    db: Arc<Database>,
    main: Arc<Branch>,
    /// Whether the server has the content that was last sent.
    has_content: AtomicBool,
}

/// What the server has offered, on a hidden branch.
struct Stage {
    number: u64,
    forgettings: u64,
    /// What had been sent by then.
    start: View,
    view: View,
}

fn unexpected(reply: Option<Reply>) -> Error {
    match reply {
        Some(Reply::Refused { cause, hint }) => declined(cause, hint),
        _ => declined(
            "the server's answer does not fit the question",
            "upgrade annal at both ends",
        ),
    }
}

fn ask(link: &mut dyn Link, request: Request) -> Result<Option<Reply>> {
    link.send(request)?;
    link.receive(true)
}

impl Replica {
    /// A volume that is new becomes one, with nothing pinned.
    pub fn open(branches: Arc<Branches>) -> Result<Self> {
        let db = branches.db.clone();
        if db.catalog().replication.origin.is_none() {
            let origin = Origin {
                id: u64::from_le_bytes(db.env().random()),
                sent: Seq::ZERO,
                taken: None,
                roots: BTreeSet::new(),
                numbers: 0..0,
                conflicts: 0,
                told: 0,
                forgettings: 0,
                past_begins: Seq::ZERO,
            };
            db.edit_catalog(|catalog| {
                catalog.set_origin(origin);
                Ok(())
            })?;
            db.sync()?;
        }
        Ok(Self {
            main: branches.get(MAIN),
            branches,
            db,
            has_content: false.into(),
        })
    }

    fn origin(&self) -> Origin {
        self.db
            .catalog()
            .replication
            .origin
            .clone()
            .expect("it is a replica")
    }

    fn change_origin(&self, change: impl FnOnce(&mut Origin)) -> Result<()> {
        self.db.edit_catalog(|catalog| {
            catalog.change_origin(change);
            Ok(())
        })
    }

    pub fn roots(&self) -> BTreeSet<Ino> {
        self.origin().roots
    }

    /// `None` if it is gone.
    pub fn path_of(&self, ino: Ino) -> Result<Option<Vec<u8>>> {
        self.db.read(&self.main.view, |view| {
            view.linked_inode(ino)?
                .map(|_| view.path_of(ino))
                .transpose()
        })
    }

    /// The server has every change up to this moment.
    pub fn sent(&self) -> Seq {
        self.db
            .catalog()
            .replication
            .origin
            .as_ref()
            .map_or(Seq::ZERO, |origin| origin.sent)
    }

    /// It grows with nearly every change.
    pub fn newest(&self) -> Seq {
        self.db.newest()
    }

    /// The moment that has every change so far.
    pub fn now(&self) -> Seq {
        self.db.end_of(&self.main.view)
    }

    /// Whether the server lacks a change from up to this moment.
    pub fn has_unsent(&self, until: Seq) -> bool {
        let sent = self.sent();
        sent > Seq::ZERO && moments(&self.db, sent, until).next().is_some()
    }

    /// The bytes are those that the present has and the server lacks.
    pub fn unsent(&self) -> Result<Option<Unsent>> {
        let sent = self.sent();
        let (present, _held) = self.db.freeze(&self.main.view)?;
        let first = moments(&self.db, sent, present.until())
            .next()
            .transpose()?;
        let Some((_, first)) = first.filter(|_| sent > Seq::ZERO) else {
            return Ok(None);
        };
        let (base, _base_held) = self.db.freeze(&present.at(sent))?;
        let mut bytes = Edit::Clear.weight();
        let mut count = |edit: Edit| {
            bytes += edit.weight();
            Ok(())
        };
        let mut differ = Differ::new(
            &self.db,
            Sight::of_replica(&base),
            Sight::of_replica(&present),
            &mut count,
        );
        differ.reads_content = false;
        let content_bytes = differ.run(false)?;
        Ok(Some(Unsent {
            bytes: content_bytes + bytes as u64,
            since: first.time,
        }))
    }

    /// Whether a node can be made. Several threads may be about to.
    pub fn has_numbers(&self) -> bool {
        let end = self
            .db
            .catalog()
            .replication
            .origin
            .as_ref()
            .map_or(0, |origin| origin.numbers.end);
        self.db.last_ino().0 + 1024 < end
    }

    /// How many conflicts there have been since this was last called.
    pub fn take_untold(&self) -> Result<u64> {
        let mut untold = 0;
        self.change_origin(|origin| {
            untold = origin
                .conflicts
                .saturating_sub(std::mem::replace(&mut origin.told, origin.conflicts))
        })?;
        Ok(untold)
    }

    pub fn is_being_written(&self, ino: Ino) -> bool {
        self.main.is_being_written(ino)
    }

    pub fn begin(&self, link: &mut dyn Link) -> Result<()> {
        let origin = self.origin();
        let request = Request::Begin {
            id: origin.id,
            sent: origin.sent,
            taken: origin.taken,
            wants_numbers: self.db.last_ino().0 + NUMBERS_GRANTED / 2 > origin.numbers.end,
        };
        let reply = ask(link, request)?;
        let Some(Reply::Ready {
            step,
            time,
            has_content,
            numbers,
            conflicts,
        }) = reply
        else {
            return Err(unexpected(reply));
        };
        let is_own = step == origin.sent
            || (step > origin.sent && time.is_some() && time == self.time_of(step)?);
        if !is_own {
            return Err(declined(
                "the server has had later changes from these pinned folders, as when a state directory is restored from a copy",
                "",
            ));
        }
        self.has_content.store(has_content, Relaxed);
        if let Some(numbers) = &numbers {
            self.db
                .new_inos(numbers.start.saturating_sub(self.db.last_ino().0 + 1))?;
        }
        self.change_origin(|origin| {
            origin.sent = step;
            origin.taken = None;
            origin.conflicts = conflicts;
            origin.numbers = numbers.unwrap_or(origin.numbers.clone());
        })
    }

    /// `None` unless it is a moment that changed something.
    fn time_of(&self, seq: Seq) -> Result<Option<WallNanos>> {
        let found = moments(&self.db, seq - 1, seq).next().transpose()?;
        Ok(found.map(|(_, moment)| moment.time))
    }

    /// The folder at a path and the bytes below it, or why it cannot be pinned.
    pub fn find(
        &self,
        link: &mut dyn Link,
        path: &[u8],
    ) -> Result<std::result::Result<(Ino, u64), String>> {
        if self.roots().len() >= MAX_ROOTS {
            return Ok(Err(format!("{MAX_ROOTS} folders are pinned already")));
        }
        match ask(link, Request::Find(path.to_vec()))? {
            Some(Reply::Found(found)) => Ok(found),
            other => Err(unexpected(other)),
        }
    }

    /// Lets the server forget it.
    pub fn end(&self, link: &mut dyn Link) -> Result<()> {
        match ask(link, Request::End)? {
            Some(Reply::Ended) => Ok(()),
            other => Err(unexpected(other)),
        }
    }

    /// Returns once every change so far is in the server's stores.
    pub fn push(&self, link: &mut dyn Link) -> Result<()> {
        let (present, _held) = self.db.freeze(&self.main.view)?;
        self.push_up_to(link, &present)
    }

    /// The same in one step, so that the server sees nothing of what was replaced meanwhile.
    pub fn push_only_latest(&self, link: &mut dyn Link) -> Result<()> {
        let (present, _held) = self.db.freeze(&self.main.view)?;
        if !self.has_unsent(present.until()) {
            return Ok(());
        }
        self.db.sync()?;
        let last = moments(&self.db, self.sent(), present.until()).last();
        self.send_steps(link, &present, vec![last.expect("something is unsent")?.0])
    }

    fn push_up_to(&self, link: &mut dyn Link, present: &View) -> Result<()> {
        while self.has_unsent(present.until()) {
            // After a power cut, the number of a moment that was lost would be given to another.
            self.db.sync()?;
            self.send_steps(link, present, cuts(&self.db, present, self.sent())?)?;
        }
        Ok(())
    }

    fn send_steps(&self, link: &mut dyn Link, present: &View, cuts: Vec<Seq>) -> Result<()> {
        let mut from = self.sent();
        let program = program_of(&self.db, from, *cuts.last().expect("something is unsent"))?;
        for to in cuts {
            self.send_edits(link, present, from, to)?;
            while self.hear_of_step(link, false)? {}
            let program = program.clone();
            let time = self.time_of(to)?.expect("a step ends with a change");
            link.send(Request::Step {
                from,
                to,
                time,
                program,
            })?;
            from = to;
        }
        while self.sent() < from {
            self.hear_of_step(link, true)?;
        }
        Ok(())
    }

    fn hear_of_step(&self, link: &mut dyn Link, waits: bool) -> Result<bool> {
        match link.receive(waits)? {
            None if !waits => Ok(false),
            Some(Reply::Stored { step, conflicts }) => self
                .change_origin(|origin| {
                    origin.sent = step;
                    origin.conflicts = conflicts;
                })
                .map(|()| true),
            other => Err(unexpected(other)),
        }
    }

    fn send_edits(&self, link: &mut dyn Link, present: &View, from: Seq, to: Seq) -> Result<()> {
        let old = present.at(from);
        let new = present.at(to);
        let mut batches = Batches::new(|edits| {
            while self.hear_of_step(link, false)? {}
            link.send(Request::Edits(edits))
        });
        let mut emit = |edit| batches.add(edit);
        let mut differ = Differ::new(
            &self.db,
            Sight::of_replica(&old),
            Sight::of_replica(&new),
            &mut emit,
        );
        differ.reuses_content = self.has_content.load(Relaxed);
        differ.run(false)?;
        batches.finish().map(drop)
    }

    /// Pushes, and then makes the replica what the server has of these folders.
    pub fn pull(&self, link: &mut dyn Link, pull: &Pull, switch: Switch) -> Result<Pulled> {
        self.push(link)?;
        self.with_stage(link, pull, None, |link, stage| {
            if let Some(ino) = self.in_the_way(stage)? {
                return Ok(Pulled::Blocked(ino));
            }
            // Whatever takes long is sent while writers can go on.
            loop {
                let began = self.db.env().steady();
                self.push(link)?;
                if self.db.env().steady() - began < QUICK_PUSH {
                    break;
                }
            }
            let switched = switch(&|ino| {
                stage
                    .view
                    .linked_inode(ino)
                    .is_ok_and(|inode| inode.is_some())
            })?;
            let (pulled, _) = self.main.large_transaction(0, Need::Rows, |editor| {
                self.push_up_to(link, &editor.before)?;
                if switched.is_none() && self.sent() == stage.start.until() {
                    return self.take(editor, stage, &pull.roots);
                }
                // What was staged lacks those changes. Writers wait for one more round trip, so
                // that a busy folder is brought up to date too.
                let again = Pull {
                    has_staged: true,
                    ..pull.clone()
                };
                self.with_stage(link, &again, Some(&stage.view), |_, stage| {
                    self.take(editor, stage, &pull.roots)
                })
            })?;
            drop(switched);
            if self.origin().taken.is_some() {
                self.begin(link)?;
            }
            Ok(pulled)
        })
    }

    /// Fetches the server's present beside what was last sent, and calls `work` if they differ.
    fn with_stage(
        &self,
        link: &mut dyn Link,
        pull: &Pull,
        earlier: Option<&View>,
        work: impl FnOnce(&mut dyn Link, &Stage) -> Result<Pulled>,
    ) -> Result<Pulled> {
        let first = ask(link, Request::Pull(pull.clone()))?;
        if let Some(Reply::Offered {
            number: None,
            forgettings,
        }) = first
        {
            if forgettings != self.origin().forgettings {
                self.db.edit_catalog(|catalog| {
                    catalog.note_forgettings(forgettings);
                    Ok(())
                })?;
            }
            return Ok(Pulled::Current);
        }
        let start = match self.sent() {
            Seq::ZERO => self.main.view.clone(),
            sent => self.main.view.at(sent),
        };
        let (start, _held) = self.db.freeze(&start)?;
        self.branches.with_scratch(&start, |scratch| {
            let ((number, forgettings), _) =
                scratch.large_transaction(0, Need::Rows, |editor| {
                    let mut download = Download::new(&self.db, editor, earlier);
                    let mut reply = first;
                    while let Some(Reply::Edits(edits)) = reply {
                        for edit in edits {
                            download.apply(edit)?;
                        }
                        reply = link.receive(true)?;
                    }
                    match reply {
                        Some(Reply::Offered {
                            number: Some(number),
                            forgettings,
                        }) => download.finish().map(|()| (number, forgettings)),
                        other => Err(unexpected(other)),
                    }
                })?;
            let (view, _held) = self.db.freeze(&scratch.view)?;
            work(
                link,
                &Stage {
                    number,
                    forgettings,
                    start: start.clone(),
                    view,
                },
            )
        })
    }

    /// A file that is open for writing and is to change or go, or that is open with no name and is to
    /// come back.
    fn in_the_way(&self, Stage { start, view, .. }: &Stage) -> Result<Option<Ino>> {
        let side = |view: &View, ino| -> Result<_> {
            Ok(view.linked_inode(ino)?.map(|inode| Side {
                name: inode.home.clone(),
                ino,
                inode,
            }))
        };
        for ino in self.main.open_files() {
            let is_in_the_way = match (side(start, ino)?, side(view, ino)?) {
                (None, new) => new.is_some(),
                _ if !self.main.is_being_written(ino) => false,
                (Some(old), Some(new)) => !self.db.has_same_content((start, &old), (view, &new))?,
                (Some(_), None) => true,
            };
            if is_in_the_way {
                return Ok(Some(ino));
            }
        }
        Ok(None)
    }

    /// Makes the present what has been staged. All that it had has been sent.
    fn take(&self, editor: &mut Editor, stage: &Stage, roots: &BTreeSet<Ino>) -> Result<Pulled> {
        if let Some(ino) = self.in_the_way(stage)? {
            return Ok(Pulled::Blocked(ino));
        }
        editor.make_action("annal sync");
        let before = editor.before.clone();
        let mut download = Download::new(&self.db, editor, Some(&stage.view));
        let mut apply = |edit| download.apply(edit);
        let mut differ = Differ::new(
            &self.db,
            Sight::of_replica(&before),
            Sight::of_replica(&stage.view),
            &mut apply,
        );
        differ.staged = Some(Sight::of_replica(&stage.view));
        differ.run(false)?;
        download.finish()?;
        let number = stage.number;
        let forgettings = stage.forgettings;
        let roots = roots.clone();
        editor.finish = Some(Box::new(move |catalog, seq| {
            catalog.change_origin(|origin| {
                origin.sent = seq;
                origin.taken = Some(number);
                origin.roots = roots;
            });
            catalog.note_forgettings(forgettings);
        }));
        Ok(Pulled::Current)
    }

    /// Drops every pinned folder. It is of no more use afterwards.
    pub fn discard(&self, even_unsent: bool) -> Result<()> {
        let cleared = self.main.large_transaction(0, Need::Nothing, |editor| {
            if !self.main.open_files().is_empty() {
                return Err(declined(
                    "a file in a pinned folder is open",
                    "close it; `fuser -vm` shows who has it",
                ));
            } else if !even_unsent && self.has_unsent(editor.before.until()) {
                return Err(declined(
                    "it has changes that the server lacks",
                    "run `annal sync` first, or drop them with --discard",
                ));
            }
            editor.keeps_numbers = true;
            editor.empty_folder(ROOT)?;
            let root = Blueprint {
                inode: Inode {
                    gid: Access::Stub.group(),
                    ..editor.view.inode(ROOT)?
                },
                xattrs: Vec::new(),
                data: Data::Unchanged,
            };
            editor.update(ROOT, &root)?;
            editor.finish = Some(Box::new(|catalog, _| {
                catalog.change_origin(|origin| origin.roots.clear())
            }));
            Ok(())
        });
        cleared.map(drop)
    }
}

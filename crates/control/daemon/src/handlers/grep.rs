//! Searching a volume where it is, so that each distinct content is scanned once.
//!
//! One thread lists the files or versions, others scan them, and the caller's sends what they find.
//! A content that has been met is answered from what was found in it. Of a large one that has not,
//! only the new pieces are read. Of a version that only adds to the one before, only that much is
//! even listed.

use std::io::{self, Cursor, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use annal_api::commands::{Grep, GrepOrder, GrepReply, Line};
use annal_api::patterns::Names;
use annal_api::{Failure, Result, patterns};
use annal_document::Format;
use annal_matcher::{Digest, Event, Flow, Record, Search, Source, Stop, Summary};
use annal_volume::{Files, Note, Piece, Text};
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::{Context, Handle, Replies};

/// In one process, and for one user.
const SEARCHES_AT_ONCE: (usize, usize) = (8, 2);
const MAX_CONTEXT_LINES: usize = 10_000;
const TEXTS_QUEUED: usize = 32;
const REPLY_BYTES: usize = 64 << 10;
/// A content in which more is found is scanned again when it is met again.
const REMEMBERED_BYTES: usize = 256 << 10;
const DIGESTED_FROM_BYTES: u64 = 256 << 10;
/// A smaller piece is scanned faster than it is looked up.
const REMEMBERED_PIECE_BYTES: usize = 4 << 10;

static SEARCHERS: Mutex<Vec<u32>> = Mutex::new(Vec::new());

struct Turn(u32);

impl Turn {
    fn take(user: u32) -> Result<Self> {
        let mut searchers = SEARCHERS.lock();
        let (in_all, each) = SEARCHES_AT_ONCE;
        if searchers.len() >= in_all
            || searchers.iter().filter(|other| **other == user).count() >= each
        {
            return Err(Failure::new(
                format!("at most {each} searches run at once for a user, and {in_all} in all"),
                "wait for one to finish",
            ));
        }
        searchers.push(user);
        Ok(Self(user))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut searchers = SEARCHERS.lock();
        if let Some(own) = searchers.iter().position(|user| *user == self.0) {
            searchers.swap_remove(own);
        }
    }
}

/// All that is in a content, once that has been scanned and unless it is too much.
type Memo = Arc<OnceLock<Vec<Line>>>;

#[derive(Clone)]
struct ByBytes;

fn weight(lines: &[Line]) -> usize {
    lines
        .iter()
        .map(|line| size_of::<Line>() + line.bytes.len())
        .sum()
}

/// A weight must stay as it was when it went in.
impl Weighter<u128, (Memo, usize)> for ByBytes {
    fn weight(&self, _: &u128, (_, bytes): &(Memo, usize)) -> u64 {
        128 + *bytes as u64
    }
}

impl Weighter<u128, Arc<Digest>> for ByBytes {
    fn weight(&self, _: &u128, digest: &Arc<Digest>) -> u64 {
        128 + digest.weight() as u64
    }
}

struct Job {
    text: Arc<Text>,
    content: u128,
    memo: Memo,
    is_repeat: bool,
    /// Scanned in place of the text.
    summary: Option<Arc<Summary>>,
    /// If its name is that of a document that is to be read as one.
    format: Option<Format>,
}

/// What has been read of a file whose versions each add to the one before.
#[derive(Default)]
struct Growing {
    summary: Summary,
    bytes: u64,
}

struct Scanner<'a> {
    search: Search<'a>,
    reads_documents: bool,
    memos: Cache<u128, (Memo, usize), ByBytes>,
    digests: Cache<u128, Arc<Digest>, ByBytes>,
    replies: mpsc::SyncSender<GrepReply>,
}

fn read_piece(text: &Text, piece: Piece) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; piece.bytes];
    text.read(piece, &mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// `None` if it has only the name of one.
fn text_of_document(text: &Arc<Text>, format: Format) -> io::Result<Option<String>> {
    let reader = annal_document::Reader::await_turn();
    let mut document = Vec::new();
    for piece in text.pieces() {
        document.extend(read_piece(text, piece.map_err(io::Error::other)?)?);
        if document.len() >= 4 && !format.fits(&document) {
            return Ok(None);
        } else if text.size() > annal_document::MAX_BYTES {
            return Err(io::Error::other(annal_document::Error::TooLarge));
        }
    }
    let read = format
        .fits(&document)
        .then(|| reader.text_of(format, &document));
    read.transpose().map_err(io::Error::other)
}

/// A text, with a digest in place of each piece if it is large.
struct Reader<'a, P> {
    scanner: &'a Scanner<'a>,
    text: Arc<Text>,
    pieces: P,
    digests: bool,
    piece: Cursor<Vec<u8>>,
}

impl<P: Iterator<Item = annal_volume::Result<Piece>>> Read for Reader<'_, P> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            let Some(piece) = self.pieces.next().transpose().map_err(io::Error::other)? else {
                return Ok(0);
            };
            let read = |out: &mut [u8]| self.text.read(piece, out).map_err(io::Error::other);
            let search = &self.scanner.search;
            let mut bytes = Vec::new();
            if self.digests {
                self.scanner.digest(&self.text, piece)?.write_to(&mut bytes);
                self.digests = piece.offset > 0 || search.can_digest(&bytes);
            }
            match out.get_mut(..piece.bytes) {
                _ if self.digests => self.piece = Cursor::new(bytes),
                Some(out) => return read(out).map(|()| piece.bytes),
                None => self.piece = Cursor::new(read_piece(&self.text, piece)?),
            }
        }
        self.piece.read(out)
    }
}

/// What has been found in the text that is being reported.
#[derive(Default)]
struct Tally {
    lines: Vec<Line>,
    bytes: usize,
    has_sent: bool,
}

impl<'a> Scanner<'a> {
    /// `growing` is carried from each text to the next.
    fn job(&self, text: Text, growing: &mut Option<Growing>) -> Job {
        let text = Arc::new(text);
        let before = growing.take().unwrap_or_default();
        let format = Format::of_name(&text.name).filter(|_| self.reads_documents);
        if text.continues && format.is_none() && self.search.can_digest(b"") {
            *growing = self.extend(before, &text);
        }
        let Some(Growing { summary, .. }) = growing else {
            return self.job_for_whole(text, format);
        };
        let summary = Some(Arc::new(summary.clone()));
        Job {
            text,
            content: 0,
            memo: Memo::default(),
            is_repeat: false,
            summary,
            format,
        }
    }

    /// `None` if the summary gets too large, or cannot be made. Reading the whole text then says
    /// why.
    fn extend(&self, Growing { mut summary, bytes }: Growing, text: &Arc<Text>) -> Option<Growing> {
        // Each job in the queue has a copy.
        let limit = self.search.max_record_bytes / TEXTS_QUEUED;
        for piece in text.pieces_from(bytes) {
            if summary.is_complete() {
                break;
            }
            let piece = piece.ok()?;
            let mut part = Vec::new();
            if piece.bytes < REMEMBERED_PIECE_BYTES {
                part = read_piece(text, piece).ok()?;
            } else {
                self.digest(text, piece).ok()?.write_to(&mut part);
            }
            summary.append(&self.search, &part);
            if summary.weight() > limit
                || !self.search.can_digest(summary.text())
                || self.search.is_abandoned()
            {
                return None;
            }
        }
        Some(Growing {
            summary,
            bytes: text.size(),
        })
    }

    fn digest(&self, text: &Text, piece: Piece) -> io::Result<Arc<Digest>> {
        let make = || read_piece(text, piece).map(|bytes| Arc::new(self.search.digest(bytes)));
        self.digests.get_or_insert_with(&piece.identity, make)
    }

    fn job_for_whole(&self, text: Arc<Text>, format: Option<Format>) -> Job {
        let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
        hasher.update(&[format.map_or(u8::MAX, |format| format as u8)]);
        // If it is damaged, reading it will say so.
        let is_whole = text
            .pieces()
            .try_for_each(|piece| piece.map(|piece| hasher.update(&piece.identity.to_le_bytes())))
            .is_ok();
        let content = if is_whole { hasher.digest128() } else { 0 };
        let known = self.memos.get(&content).filter(|_| is_whole);
        let is_repeat = known.is_some();
        let memo = known.unwrap_or_default().0;
        if !is_repeat {
            self.memos.insert(content, (memo.clone(), 0));
        }
        Job {
            text,
            content,
            memo,
            is_repeat,
            summary: None,
            format,
        }
    }

    fn open(&'a self, job: &Job) -> io::Result<Source<'a>> {
        if let Some(summary) = &job.summary {
            return Ok(Source::Reader(Box::new(Cursor::new(
                summary.text().to_vec(),
            ))));
        }
        if let Some(format) = job.format.filter(|_| !job.is_repeat)
            && let Some(text) = text_of_document(&job.text, format)?
        {
            return Ok(Source::Reader(Box::new(Cursor::new(text))));
        }
        let text = job.text.clone();
        let digests = job.text.size() >= DIGESTED_FROM_BYTES && self.search.can_digest(b"");
        let pieces = text
            .pieces()
            .take(if job.is_repeat { 0 } else { usize::MAX });
        Ok(Source::Reader(Box::new(Reader {
            scanner: self,
            text,
            pieces,
            digests,
            piece: Cursor::default(),
        })))
    }

    fn send(&self, reply: GrepReply) -> Flow {
        self.replies
            .send(reply)
            .map_or(Flow::Break(Stop::All), Flow::Continue)
    }

    fn hear(&'a self, tally: &mut Tally, job: &Job, event: Event) -> Flow {
        let send = |lines: &[Line], is_last| {
            self.send(GrepReply::Lines {
                of: job.text.info.clone(),
                lines: lines.to_vec(),
                is_last,
            })
        };
        match (event, job.memo.get()) {
            (Event::Pause, _) => Flow::Continue(()),
            (Event::Record(record), _) => {
                let Record {
                    is_selected,
                    is_adjacent,
                    is_binary,
                    ..
                } = record;
                tally.lines.push(Line {
                    bytes: record.bytes.to_vec(),
                    number: job
                        .summary
                        .as_ref()
                        .map_or(record.line, |summary| summary.line_number(record.line)),
                    is_selected,
                    is_adjacent,
                    is_binary,
                });
                tally.bytes += weight(&tally.lines[tally.lines.len() - 1..]);
                if tally.bytes
                    > if tally.has_sent {
                        REPLY_BYTES
                    } else {
                        REMEMBERED_BYTES
                    }
                {
                    tally.bytes = 0;
                    tally.has_sent = true;
                    send(&std::mem::take(&mut tally.lines), false)?;
                }
                Flow::Continue(())
            }
            (Event::End(_), Some(lines)) if job.is_repeat => {
                if lines.is_empty() {
                    Flow::Continue(())
                } else {
                    send(lines, true)
                }
            }
            (Event::End(_), None) if job.is_repeat => {
                let again = Job {
                    text: job.text.clone(),
                    memo: job.memo.clone(),
                    is_repeat: false,
                    summary: None,
                    ..*job
                };
                self.run(
                    Search {
                        threads: 1,
                        ..self.search
                    },
                    &mut [again].into_iter(),
                )
            }
            (Event::End(result), _) => {
                let Tally {
                    lines,
                    has_sent,
                    bytes,
                } = std::mem::take(tally);
                if has_sent || !lines.is_empty() {
                    send(&lines, true)?;
                }
                if let Err(error) = result {
                    return self.send(GrepReply::Unreadable {
                        path: job.text.info.path.clone(),
                        reason: error.to_string(),
                    });
                } else if !has_sent && job.summary.is_none() && job.memo.set(lines).is_ok() {
                    self.memos.insert(job.content, (job.memo.clone(), bytes));
                }
                Flow::Continue(())
            }
        }
    }

    fn run(&'a self, search: Search<'a>, jobs: &mut (dyn Iterator<Item = Job> + Send)) -> Flow {
        let mut tally = Tally::default();
        let mut last = Flow::Continue(());
        search.run(
            jobs,
            |job| self.open(job),
            |job, event| {
                last = self.hear(&mut tally, job, event);
                last
            },
        );
        last
    }
}

impl Handle for Grep {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        grep(context, &files, &self.path, &self.order, replies)
    }
}

fn grep(
    context: &Context,
    files: &Files,
    path: &[u8],
    order: &GrepOrder,
    replies: &Replies<GrepReply>,
) -> Result<()> {
    let _turn = Turn::take(context.author())?;
    let GrepOrder {
        inverts,
        before,
        after,
        is_text,
        most,
        ..
    } = *order;
    if before.max(after) > MAX_CONTEXT_LINES {
        return Err(Failure::new(
            format!("at most {MAX_CONTEXT_LINES} lines of context come from a volume"),
            "ask for fewer",
        ));
    }
    let matcher = patterns::compile(&order.pattern)?;
    let names = Names::new(&order.include, &order.exclude)?;
    let share = context.volume.memory_bytes() / 32;
    let caller = &context.caller;
    let _kept = files.names().keep_texts();
    let is_abandoned = &Arc::new(AtomicBool::new(false));
    let search = Search {
        abandoned: Some(&**is_abandoned),
        inverts,
        before,
        after,
        is_text,
        most,
        counts_lines: true,
        max_record_bytes: share,
        ..Search::new(&matcher)
    };
    let (sender, outgoing) = mpsc::sync_channel(1);
    let (jobs, waiting) = mpsc::sync_channel(TEXTS_QUEUED);
    let memos = Cache::with_weighter(share / 512, share as u64, ByBytes);
    let digests = Cache::with_weighter(share / 512, share as u64, ByBytes);
    let scanner = Arc::new(Scanner {
        search,
        reads_documents: order.reads_documents,
        memos,
        digests,
        replies: sender,
    });
    std::thread::scope(|scope| {
        let lister = scanner.clone();
        let listing = scope.spawn(move || {
            let mut growing = None;
            let accept = &mut |text: Text| {
                !search.is_abandoned()
                    && (!names.take(&text.name)
                        || jobs.send(lister.job(text, &mut growing)).is_ok())
            };
            // This thread may read for long without finding a text to offer.
            let has_gone = is_abandoned.clone();
            annal_env::interruptible(
                move || has_gone.load(Ordering::Relaxed),
                || match &order.history {
                    Some(span) => files.names().texts_ever(caller, path, span, accept),
                    None => files
                        .names()
                        .texts(caller, path, accept, &mut |note| match note {
                            Note::Unreadable { path, reason } => lister
                                .send(GrepReply::Unreadable { path, reason })
                                .is_continue(),
                            _ => true,
                        }),
                },
            )
        });
        scope.spawn(move || _ = scanner.run(search, &mut waiting.into_iter()));
        let next = || {
            outgoing
                .recv_timeout(Duration::from_secs(1))
                .or_else(|error| {
                    if error == mpsc::RecvTimeoutError::Timeout {
                        Ok(GrepReply::Pause)
                    } else {
                        Err(error)
                    }
                })
        };
        replies.send_all(std::iter::from_fn(|| next().ok()));
        is_abandoned.store(true, Ordering::Relaxed);
        drop(outgoing);
        Ok(listing.join().expect("a panic ends the process")?)
    })
}

//! `annal grep`: from its flags to searches here or in a volume.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use annal_api::commands::{GrepOrder, GrepReply, Line};
use annal_api::{Failure, Result, commands as api, patterns};
use annal_matcher::{Costs, Delimiter, Event, Extent, Flow, Matcher, Record, Search, Stop, Syntax};
use annal_volume::Span;

use self::inputs::Inputs;
use self::printer::{Label, Printer};
use super::Answer;
use crate::cli::{Global, Grep, Matching};
use crate::target::Target;

mod inputs;
mod printer;

const MAX_PATTERN_FILE_BYTES: u64 = 4 << 20;

/// Takes what is found, wherever that was.
type Sink<'a> = &'a mut (dyn FnMut(&Label, Event) -> Flow + Send);

enum Place<'a> {
    Here(Box<Inputs>),
    /// Each with its path there, and as it was typed.
    Volumes(Vec<(Target<'a>, Vec<u8>, &'a OsString)>),
}

fn patterns_in(file: &std::path::Path) -> Result<Vec<Vec<u8>>> {
    let mut text = Vec::new();
    let file = if file.as_os_str() == "-" {
        "/dev/stdin".as_ref()
    } else {
        file
    };
    let read = std::fs::File::open(file).and_then(|file| {
        annal_matcher::decoded(file)
            .take(MAX_PATTERN_FILE_BYTES + 1)
            .read_to_end(&mut text)
    });
    if read.map_err(|error| Failure::at(file, error))? as u64 > MAX_PATTERN_FILE_BYTES {
        return Err(Failure::new(
            format!("{} is larger than 4 MiB", file.display()),
            "search for its patterns in parts",
        ));
    }
    let lines = text
        .split_inclusive(|byte| *byte == b'\n')
        .map(|line| line.strip_suffix(b"\n").unwrap_or(line));
    Ok(lines
        .map(|line| line.strip_suffix(b"\r").unwrap_or(line).to_vec())
        .collect())
}

/// The pattern, and the files.
fn pattern_of<'a>(
    flags: &Matching,
    mut words: &'a [OsString],
) -> Result<(annal_matcher::Query, &'a [OsString])> {
    let missing = || {
        Failure::new(
            "no pattern is given",
            "write `annal grep PATTERN FILE`; see --help",
        )
    };
    let is_first_word = flags.patterns.is_empty() && flags.pattern_files.is_empty();
    let typed = if is_first_word {
        words.split_off(..1).ok_or_else(missing)?
    } else {
        &flags.patterns
    };
    let mut patterns: Vec<Vec<u8>> = typed
        .iter()
        .flat_map(|lines| lines.as_bytes().split(|byte| *byte == b'\n'))
        .map(Into::into)
        .collect();
    for file in &flags.pattern_files {
        patterns.extend(patterns_in(file)?);
    }
    let words_or_any = if flags.word_regexp {
        Extent::Words
    } else {
        Extent::Anything
    };
    let query = annal_matcher::Query {
        patterns,
        syntax: if flags.fixed_strings {
            Syntax::Literal
        } else {
            Syntax::Full
        },
        ignores_case: flags.ignore_case,
        extent: if flags.line_regexp {
            Extent::Record
        } else {
            words_or_any
        },
        errors: flags.errors.unwrap_or(if flags.best { u8::MAX } else { 0 }),
        costs: Costs {
            insertion: flags.insertion_cost,
            deletion: flags.deletion_cost,
            substitution: flags.substitution_cost,
        },
        delimiter: flags.delimiter.clone().map(|regex| Delimiter {
            regex,
            ends_record: flags.delimiter_after,
        }),
    };
    Ok((query, words))
}

impl Place<'_> {
    fn search(
        &self,
        matcher: &Matcher,
        order: &GrepOrder,
        counts_lines: bool,
        sink: Sink,
    ) -> Result<()> {
        let GrepOrder {
            inverts,
            before,
            after,
            is_text,
            most,
            ..
        } = *order;
        let targets = match self {
            Self::Volumes(targets) => targets,
            Self::Here(inputs) => {
                let search = Search {
                    inverts,
                    before,
                    after,
                    is_text,
                    most,
                    counts_lines,
                    ..Search::new(matcher)
                };
                search.run(
                    inputs.each(),
                    |input| inputs.open(input),
                    |input, event| sink(&input.label, event),
                );
                return Ok(());
            }
        };
        let mut is_wanted = true;
        for (target, path, typed) in targets {
            let command = api::Grep {
                path: path.clone(),
                order: order.clone(),
            };
            let mut is_skipping = false;
            let label = |found: &[u8], version| Label {
                path: target.show_below(typed, path, found),
                version,
            };
            let mut hear = |reply| match reply {
                GrepReply::Unreadable { path, reason } => sink(
                    &label(&path, None),
                    Event::End(Err(std::io::Error::other(reason))),
                ),
                GrepReply::Lines { of, lines, is_last } => {
                    let label = label(&of.path, of.version);
                    for &Line {
                        ref bytes,
                        number: line,
                        is_selected,
                        is_adjacent,
                        is_binary,
                    } in &lines
                    {
                        match (!is_skipping).then(|| {
                            sink(
                                &label,
                                Event::Record(Record {
                                    bytes,
                                    line,
                                    is_selected,
                                    is_adjacent,
                                    is_binary,
                                }),
                            )
                        }) {
                            Some(Flow::Break(Stop::All)) => return Flow::Break(Stop::All),
                            flow => is_skipping = flow != Some(Flow::Continue(())),
                        }
                    }
                    is_skipping &= !is_last;
                    sink(
                        &label,
                        if is_last {
                            Event::End(Ok(()))
                        } else {
                            Event::Pause
                        },
                    )
                }
                GrepReply::Pause => sink(&Label::default(), Event::Pause),
            };
            if is_wanted {
                target.ask_while(command, |reply| {
                    is_wanted = hear(reply) != Flow::Break(Stop::All);
                    is_wanted
                })?;
            }
        }
        Ok(())
    }

    /// The fewest errors with which anything matches, or the most that are allowed.
    fn fewest_errors(&self, order: &GrepOrder) -> Result<u8> {
        let mut least_possible = 0;
        for errors in annal_matcher::rising_errors(order.pattern.errors) {
            let pattern = annal_matcher::Query {
                errors,
                ..order.pattern.clone()
            };
            let matcher = patterns::compile(&pattern)?;
            let mut fewest = None;
            self.search(
                &matcher,
                &GrepOrder {
                    pattern,
                    before: 0,
                    after: 0,
                    most: u64::MAX,
                    ..order.clone()
                },
                false,
                &mut |_, event| {
                    if let Event::Record(record) = event {
                        fewest = fewest
                            .into_iter()
                            .chain(matcher.errors_in(matcher.text_of(record.bytes)))
                            .min();
                    }
                    if fewest == Some(least_possible) {
                        Flow::Break(Stop::All)
                    } else {
                        Flow::Continue(())
                    }
                },
            )?;
            least_possible = errors.saturating_add(1);
            if let Some(fewest) = fewest {
                return Ok(fewest);
            }
        }
        Ok(order.pattern.errors)
    }
}

pub fn run(flags: &Global, grep: &Grep) -> Result<Answer> {
    crate::allocator::use_small_pages();
    let shown = &grep.shown;
    let (pattern, files) = pattern_of(&grep.matching, &grep.words)?;
    let here = [".".into()];
    let needs_one = shown.quiet || shown.files_with_matches || shown.files_without_match;
    let context = |own: Option<usize>| {
        own.or(shown.context)
            .filter(|_| !needs_one && !shown.count && !shown.only_matching)
    };
    let globs = |globs: &[OsString]| globs.iter().map(|glob| glob.as_bytes().to_vec()).collect();
    let mut order = GrepOrder {
        reads_documents: false,
        pattern,
        history: grep.history.then(|| Span {
            since: grep.since.clone(),
            until: grep.until.clone(),
        }),
        include: globs(&grep.include),
        exclude: globs(&grep.exclude),
        inverts: grep.matching.invert_match,
        before: context(shown.before_context).unwrap_or(0),
        after: context(shown.after_context).unwrap_or(0),
        is_text: grep.text,
        most: grep
            .matching
            .max_count
            .unwrap_or(u64::MAX)
            .min(if needs_one { 1 } else { u64::MAX }),
    };
    order.reads_documents = order.history.is_some() && !order.is_text;
    let (place, has_several) = if grep.history || flags.volume.is_some() {
        if shown.files_without_match || !grep.exclude_dir.is_empty() {
            return Err(Failure::new(
                "-L and --exclude-dir are for files that are mounted",
                "mount the volume, and leave out --volume",
            ));
        }
        let target = |typed: &'_ OsString| Target::followed_path(flags, typed);
        let typed = if files.is_empty() { &here[..] } else { files };
        (
            Place::Volumes(
                typed
                    .iter()
                    .map(|typed| target(typed).map(|(target, path)| (target, path, typed)))
                    .collect::<Result<_>>()?,
            ),
            true,
        )
    } else {
        for typed in files.iter() {
            crate::target::require_path(typed)?;
        }
        let inputs = Inputs::new(grep, files, &order, &globs(&grep.exclude_dir))?;
        let has_several = inputs.has_several();
        (Place::Here(inputs.into()), has_several)
    };
    if grep.matching.best {
        order.pattern.errors = place.fewest_errors(&order)?;
    }
    let matcher = patterns::compile(&order.pattern)?;
    let mut printer = Printer::new(
        flags,
        shown,
        &matcher,
        has_several,
        context(shown.before_context.or(shown.after_context)).is_some(),
    );
    let searched = place.search(
        &matcher,
        &order,
        shown.line_number || flags.json,
        &mut |label, event| printer.hear(label, event),
    );
    let answer = printer.finish();
    let has_own_signs = order
        .pattern
        .patterns
        .iter()
        .flatten()
        .any(|byte| b"#<".contains(byte));
    if matches!((&searched, &answer), (Ok(()), Answer::No))
        && has_own_signs
        && order.pattern.syntax == Syntax::Full
        && !shown.quiet
    {
        crate::output::suggest("# and < have a meaning in a pattern; -F takes it as plain text");
    }
    searched.map(|()| answer)
}

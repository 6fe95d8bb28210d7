//! The commands that find and watch, and their flags.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, ColorChoice, CommandFactory, Subcommand, ValueEnum, value_parser};

use super::{Cli, TargetArg};

const PATTERNS: &str = r"A pattern is a regular expression, with these besides:
  #      any run of characters      a;b   both, in any order
  <ab>   no errors in this part     a,b   either

Exits with 1 if nothing matches.

Examples:
  annal grep -2 'lantren' notes/
  annal grep -1 --history --since 1apr -i 'invoice;<2026>' ~/work";

#[derive(Subcommand)]
pub enum SearchCommand {
    /// Print the lines that match a pattern despite errors, in any files or in all of history
    #[command(after_help = PATTERNS, disable_help_flag = true, args_override_self = true)]
    #[command(override_usage = "annal grep [-N] [OPTIONS] PATTERN [FILE]...")]
    Grep(Box<Grep>),
    /// List the names that contain a pattern, from the index
    #[command(
        after_help = "Exits with 1 if none does.\n\nExample:\n  annal find -1 --history invoise ~/work",
        args_override_self = true
    )]
    Find(Find),
    /// Print the shallowest folder below this one whose path has all the words
    #[command(
        after_help = "Exits with 1 if there is none, or if there are several, which it lists.\n\n\
             Example:\n  annal where plan9/lect"
    )]
    Where {
        /// In any order and any case, with / or spaces between them
        #[arg(required = true, value_name = "WORD")]
        words: Vec<OsString>,
    },
    /// Print a shell function, acd, that goes to the folder that `where` finds
    #[command(
        after_help = "Examples:\n  eval \"$(annal shell-init bash)\"\n  annal shell-init fish | source"
    )]
    ShellInit { shell: Shell },
    /// Print the changes below a path as they happen, in order and with no gap
    #[command(
        after_help = "Example:\n  annal watch ~/work/inbox --exec 'echo \"$ANNAL_OP\" \"$1\"'"
    )]
    Watch(Watch),
    /// Print each operation with its user, its result and its time
    #[command(after_help = "Example:\n  annal trace ~/work")]
    Trace(TargetArg),
    /// Show which users and files keep a volume busy
    #[command(after_help = "Example:\n  annal top ~/work")]
    Top(Top),
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

#[derive(Args)]
pub struct Grep {
    /// The pattern, unless -e or -f gives it, and then files or folders. With none, or for -,
    /// standard input is read
    #[arg(value_name = "PATTERN|FILE")]
    pub words: Vec<OsString>,
    #[command(flatten, next_help_heading = "Matching")]
    pub matching: Matching,
    #[command(flatten, next_help_heading = "Output")]
    pub shown: Shown,
    /// Search every version that is kept, of files that are deleted too
    #[arg(long, help_heading = "Files", conflicts_with = "files_without_match")]
    pub history: bool,
    /// Only versions saved from this moment on. A day counts from its start
    #[arg(
        long,
        help_heading = "Files",
        value_name = "MOMENT",
        requires = "history"
    )]
    pub since: Option<String>,
    /// Only versions saved up to this moment
    #[arg(
        long,
        help_heading = "Files",
        value_name = "MOMENT",
        requires = "history"
    )]
    pub until: Option<String>,
    /// Only files whose names match this
    #[arg(long, help_heading = "Files", value_name = "GLOB")]
    pub include: Vec<OsString>,
    /// Leave out files whose names match this
    #[arg(long, help_heading = "Files", value_name = "GLOB")]
    pub exclude: Vec<OsString>,
    /// Leave out folders whose names match this
    #[arg(
        long,
        help_heading = "Files",
        value_name = "GLOB",
        conflicts_with = "history"
    )]
    pub exclude_dir: Vec<OsString>,
    /// With no FILE, search this folder. Folders that are named always are
    #[arg(short, long, help_heading = "Files")]
    pub recursive: bool,
    /// Take binary files for text
    #[arg(short = 'a', long, help_heading = "Files")]
    pub text: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help, help_heading = "General options")]
    help: Option<bool>,
}

#[derive(Args)]
pub struct Matching {
    /// Allow edits that cost this much together, up to 255. -2 is short for --errors 2
    #[arg(long, value_name = "N")]
    pub errors: Option<u8>,
    /// Show only the matches with the fewest errors, up to N if that is given
    #[arg(long, conflicts_with = "invert_match")]
    pub best: bool,
    /// The cost of a character too many
    #[arg(short = 'I', long, value_name = "COST", default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    pub insertion_cost: u8,
    /// The cost of a missing character
    #[arg(short = 'D', long, value_name = "COST", default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    pub deletion_cost: u8,
    /// The cost of a wrong character
    #[arg(short = 'S', long, value_name = "COST", default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    pub substitution_cost: u8,
    /// A pattern. May be given several times
    #[arg(
        short = 'e',
        long = "regexp",
        value_name = "PATTERN",
        allow_hyphen_values = true
    )]
    pub patterns: Vec<OsString>,
    /// Take patterns from the lines of a file
    #[arg(short = 'f', long = "file", value_name = "FILE")]
    pub pattern_files: Vec<PathBuf>,
    /// Patterns are plain text
    #[arg(short = 'F', short_alias = 'k', long)]
    pub fixed_strings: bool,
    #[arg(short = 'E', long, hide = true)]
    extended_regexp: bool,
    /// Take upper and lower case for the same
    #[arg(short, long)]
    pub ignore_case: bool,
    /// Match only whole words
    #[arg(short, long)]
    pub word_regexp: bool,
    /// Match only whole lines or records
    #[arg(short = 'x', long)]
    pub line_regexp: bool,
    /// Select what does not match
    #[arg(short = 'v', long)]
    pub invert_match: bool,
    /// Search records that start with this regular expression, instead of lines. '$$' makes
    /// paragraphs
    #[arg(short, long, value_name = "REGEX", allow_hyphen_values = true)]
    pub delimiter: Option<String>,
    /// The delimiter ends a record
    #[arg(short = 't', long, requires = "delimiter")]
    pub delimiter_after: bool,
    /// Stop reading a file after this many matching lines
    #[arg(short, long, value_name = "COUNT")]
    pub max_count: Option<u64>,
}

#[derive(Args)]
pub struct Shown {
    /// Print only how many lines match in each file
    #[arg(short, long)]
    pub count: bool,
    /// Print only the names of files that match
    #[arg(short = 'l', long, overrides_with = "files_without_match")]
    pub files_with_matches: bool,
    /// Print only the names of files that do not
    #[arg(short = 'L', long)]
    pub files_without_match: bool,
    /// Print only the parts that match
    #[arg(short, long)]
    pub only_matching: bool,
    /// Print nothing, and stop at the first match
    #[arg(short, long, alias = "silent")]
    pub quiet: bool,
    /// Say nothing of files that cannot be read
    #[arg(short = 's', long)]
    pub no_messages: bool,
    /// Start each line with its number
    #[arg(short = 'n', long)]
    pub line_number: bool,
    /// Start each line with its file's name, even if there is one file
    #[arg(short = 'H', long, overrides_with = "no_filename")]
    pub with_filename: bool,
    /// Never do so
    #[arg(short = 'h', long)]
    pub no_filename: bool,
    /// End each file's name with a zero byte
    #[arg(short = 'Z', long)]
    pub null: bool,
    /// Also print this many lines after each match
    #[arg(short = 'A', long, value_name = "LINES")]
    pub after_context: Option<usize>,
    /// Also print this many lines before each match
    #[arg(short = 'B', long, value_name = "LINES")]
    pub before_context: Option<usize>,
    /// Also print this many lines around each match
    #[arg(short = 'C', long, value_name = "LINES")]
    pub context: Option<usize>,
    /// When to highlight matches
    #[arg(long, alias = "colour", value_name = "WHEN", default_value = "auto", default_missing_value = "auto", num_args = 0..=1, require_equals = true)]
    pub color: ColorChoice,
}

#[derive(Args)]
pub struct Find {
    /// Plain text, unless --glob or --regex is given
    pub pattern: OsString,
    #[arg(default_value = ".")]
    pub path: OsString,
    /// Allow this many edits. -2 is short for --errors 2
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub errors: u8,
    /// Also list the names that are gone, as paths that open their last versions
    #[arg(long)]
    pub history: bool,
    /// The pattern is for the whole name, with *, ?, [abc] and {a,b}
    #[arg(long, conflicts_with = "regex")]
    pub glob: bool,
    /// The pattern is one of `annal grep`
    #[arg(long)]
    pub regex: bool,
    #[arg(
        short = 'F',
        hide = true,
        conflicts_with = "glob",
        overrides_with = "regex"
    )]
    fixed_strings: bool,
    /// Take upper and lower case for the same
    #[arg(short, long)]
    pub ignore_case: bool,
    /// End each path with a zero byte, for `xargs -0`
    #[arg(short = 'Z', long)]
    pub null: bool,
}

#[derive(Args)]
pub struct Watch {
    #[arg(default_value = ".")]
    pub path: OsString,
    /// Go on after the change that was printed with this cursor
    #[arg(long, value_name = "CURSOR")]
    pub from: Option<String>,
    /// First tell of everything that is there, unless --from is given
    #[arg(long)]
    pub existing: bool,
    /// Instead of printing a change, run this shell command with its path as $1, and with ANNAL_OP,
    /// ANNAL_PATH, ANNAL_FROM, ANNAL_USER and ANNAL_CURSOR set
    #[arg(long, value_name = "COMMAND")]
    pub exec: Option<OsString>,
}

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    pub target: TargetArg,
    /// How long each summary covers
    #[arg(long, value_name = "SPAN", default_value = "2s", value_parser = crate::units::parse_span)]
    pub interval: Duration,
    /// End after this many summaries
    #[arg(long, value_name = "COUNT")]
    pub count: Option<std::num::NonZeroU64>,
}

/// Writes `-2` as `--errors=2`, and `-i2` as that and `-i`, since the parser has no flags that are
/// numbers.
pub fn spell_out_errors(words: Vec<OsString>) -> Vec<OsString> {
    if !words.iter().any(|word| word == "grep" || word == "find") {
        return words;
    }
    let root = Cli::command();
    let mut words = words.into_iter();
    let mut command = &root;
    let mut spelt = Vec::from_iter(words.next());
    while let Some(word) = words.next() {
        let takes_value = |is_it: &dyn Fn(&clap::Arg) -> bool| {
            let flag = command
                .get_arguments()
                .chain(root.get_arguments())
                .find(|flag| is_it(flag));
            flag.is_some_and(|flag| {
                flag.get_action().takes_values() && !flag.is_require_equals_set()
            })
        };
        let value_follows = match word.as_bytes() {
            b"--" => return spelt.into_iter().chain([word]).chain(words).collect(),
            [b'-', b'-', long @ ..] => {
                takes_value(&|flag| flag.get_long().map(str::as_bytes) == Some(long))
            }
            [b'-', letters @ ..]
                if !letters.is_empty() && matches!(command.get_name(), "grep" | "find") =>
            {
                let valued = letters.iter().position(|letter| {
                    takes_value(&|flag| flag.get_short() == Some((*letter).into()))
                });
                let (plain, rest) = letters.split_at(valued.unwrap_or(letters.len()));
                for run in plain
                    .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
                    .chain([rest])
                    .filter(|run| !run.is_empty())
                {
                    spelt.push(OsString::from_vec(
                        [
                            if run[0].is_ascii_digit() {
                                &b"--errors="[..]
                            } else {
                                b"-"
                            },
                            run,
                        ]
                        .concat(),
                    ));
                }
                spelt.extend((rest.len() == 1).then(|| words.next()).flatten());
                continue;
            }
            _ => {
                command = command.find_subcommand(&word).unwrap_or(command);
                false
            }
        };
        spelt.extend(
            [word]
                .into_iter()
                .chain(value_follows.then(|| words.next()).flatten()),
        );
    }
    spelt
}

#[test]
fn a_number_is_a_flag_only_where_no_value_is_due() {
    let spelt =
        |line: &str| spell_out_errors(line.split(' ').map(Into::into).collect()).join(" ".as_ref());
    assert_eq!(
        spelt("annal --volume grep grep -i12nA3 -e -2 --color -1 - -- -4"),
        "annal --volume grep grep -i --errors=12 -n -A3 -e -2 --color --errors=1 - -- -4"
    );
    assert_eq!(spelt("annal log grep -2"), "annal log grep -2");
}

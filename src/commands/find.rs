//! `annal find`, `annal where` and `annal shell-init`.

use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;

use annal_api::commands::Found;
use annal_api::text::printable;
use annal_api::{Failure, Result, commands as api, patterns};
use annal_daemon::Handle;
use annal_matcher::{Extent, Syntax};
use serde_json::json;

use super::Answer;
use crate::cli::{Find, Global, Shell};
use crate::output::{emit, say, warn, with_path};
use crate::target::Target;

/// The dot keeps a line break at the end of a name from being taken off.
const POSIX_FUNCTION: &str = r#"acd() {
    local found
    found=$(command annal where -- "$@" && printf .) && cd -- "${found%??}" && return
    [ -z "$found" ] || command annal where -- "$@" >&2
    return 1
}"#;

const FISH_FUNCTION: &str = "function acd
    set -l found (command annal where -- $argv); and cd (string join \\n -- $found | string collect); and return
    test -z \"$found\"; or command annal where -- $argv >&2
    return 1
end";

/// Prints paths as they are found, and returns how many.
fn list(
    flags: &Global,
    target: &Target,
    search: impl Handle<Reply = Found>,
    show: impl Fn(&[u8]) -> Vec<u8>,
    end: u8,
) -> Result<usize> {
    let mut count = 0;
    let is_terminal = std::io::stdout().is_terminal();
    target.ask(search, |Found(found)| {
        let line = |(path, is_gone): &(Vec<u8>, bool)| match show(path) {
            path if flags.json => format!(
                "{}\n",
                with_path(json!({ "deleted": is_gone }), "path", &path)
            )
            .into_bytes(),
            path => [
                if is_terminal {
                    printable(&path).into_bytes()
                } else {
                    path
                },
                vec![end],
            ]
            .concat(),
        };
        count += found.len();
        emit(&found.iter().flat_map(line).collect::<Vec<_>>());
    })?;
    Ok(count)
}

pub fn find(flags: &Global, find: &Find) -> Result<Answer> {
    let (syntax, extent) = match (find.glob, find.regex) {
        (true, _) => (Syntax::Glob, Extent::Record),
        (_, is_regex) => (
            if is_regex {
                Syntax::Full
            } else {
                Syntax::Literal
            },
            Extent::Anything,
        ),
    };
    if syntax == Syntax::Literal && find.pattern.as_bytes().contains(&b'/') {
        return Err(Failure::new(
            "the pattern is for one name, and has a /",
            "give the folder after the pattern, or use `annal where`",
        ));
    }
    let patterns = patterns::in_each_form(vec![find.pattern.as_bytes().to_vec()]);
    let pattern = annal_matcher::Query {
        patterns,
        syntax,
        extent,
        ignores_case: find.ignore_case,
        errors: find.errors,
        ..Default::default()
    };
    patterns::compile(&pattern)?;
    let (target, path) = Target::followed_path(flags, &find.path)?;
    let show = |found: &[u8]| target.show_below(&find.path, &path, found);
    let search = api::Find {
        path: path.clone(),
        pattern,
        history: find.history,
    };
    if list(
        flags,
        &target,
        search,
        show,
        if find.null { 0 } else { b'\n' },
    )? > 0
    {
        return Ok(Answer::Yes);
    } else if syntax == Syntax::Literal && find.pattern.as_bytes().contains(&b'*') {
        crate::output::suggest("--glob makes * stand for any characters");
    }
    Ok(Answer::No)
}

pub fn folder(flags: &Global, words: &[OsString]) -> Result<Answer> {
    let words: Vec<Vec<u8>> = words
        .iter()
        .flat_map(|words| words.as_bytes().split(|byte| *byte == b'/'))
        .filter(|word| !word.is_empty())
        .map(Into::into)
        .collect();
    if words.is_empty() {
        return Err(Failure::new(
            "no word is given",
            "give a part of the folder's name",
        ));
    }
    let (target, path) = Target::path(flags, OsStr::new("."))?;
    match list(
        flags,
        &target,
        api::Where { path, words },
        |found| target.show(found),
        b'\n',
    )? {
        0 => warn("No folder below this one has those words in its path."),
        1 => return Ok(Answer::Yes),
        _ => {}
    }
    Ok(Answer::No)
}

pub fn shell_init(shell: Shell) -> Answer {
    say(if let Shell::Fish = shell {
        FISH_FUNCTION
    } else {
        POSIX_FUNCTION
    });
    Answer::Yes
}

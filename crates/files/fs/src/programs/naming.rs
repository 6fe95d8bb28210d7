//! What to call a process. Arguments hold secrets, so the only one that is ever kept is a program's
//! name or a word from the list here.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

/// They only start the program that is meant.
const WRAPPERS: [&str; 6] = ["doas", "setsid", "su", "sudo", "time", "timeout"];
const SHELLS: [&str; 6] = ["bash", "dash", "fish", "ksh", "sh", "zsh"];
/// Without the digits of their versions.
const INTERPRETERS: [&str; 5] = ["node", "perl", "php", "python", "ruby"];
const TOOLS: &str = "apt bun bundle cargo composer conda deno docker dotnet gem git go gradle hg jj \
    mvn npm pip pnpm poetry ruff svn terraform uv yarn";
const SUBCOMMANDS: &str = "add am apply bisect branch build check checkout cherry-pick ci clean \
    clippy clone commit compile config dedupe diff doc exec fetch fix fmt format gc generate get i \
    init install lock log maintenance merge mod mv new pack package prune pull push rebase rebuild \
    remove reset restore revert rm run stash status submodule switch sync tag test uninstall update \
    upgrade venv worktree";
const WORDS_READ: usize = 12;
const ARGUMENT_BYTES: u64 = 4096;
const ARGUMENTS_WITHIN: Duration = Duration::from_millis(200);
/// `PF_FORKNOEXEC`, among a process's flags.
const HAS_ONLY_FORKED: u32 = 0x40;

pub(super) struct Found {
    pub name: String,
    /// Whether it is still a copy of its parent.
    pub may_exec: bool,
    /// Whether it is a shell that someone types into.
    pub is_at_prompt: bool,
}

fn read(process: u32, file: &str) -> Option<String> {
    let mut bytes = Vec::with_capacity(ARGUMENT_BYTES as usize);
    let file = std::fs::File::open(format!("/proc/{process}/{file}")).ok()?;
    file.take(ARGUMENT_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

/// A group goes by its leader, unless that has ended or says nothing.
pub(super) fn look_up(leader: u32, thread: u32) -> Option<Found> {
    let own = || {
        let status = read(thread, "status")?;
        let process = status.lines().find_map(|line| line.strip_prefix("Tgid:"))?;
        describe(process.trim().parse().ok()?)
    };
    describe(leader)
        .filter(|found| !WRAPPERS.contains(&&found.name[..]))
        .or_else(own)
}

fn describe(process: u32) -> Option<Found> {
    let stat = read(process, "stat")?;
    let (title, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
    let flags: u32 = fields.split_whitespace().nth(6)?.parse().ok()?;
    let may_exec = flags & HAS_ONLY_FORKED != 0;
    // npm and others put their arguments in their title, and the kernel's threads a number.
    let name = title.split([' ', '/']).next()?;
    let is_shell = SHELLS.contains(&name);
    let has_words = is_shell || is_interpreter(name) || is_tool(name);
    let line = has_words.then(|| command_line(process)).flatten();
    let words = line.as_deref().map_or(Vec::new(), split_words);
    let arguments = words.get(1..).unwrap_or_default();
    let has_no_script = arguments.iter().all(|word| word.starts_with('-'));
    Some(Found {
        name: name_for(name, arguments),
        may_exec,
        is_at_prompt: is_shell && !may_exec && !words.is_empty() && has_no_script,
    })
}

/// Reading it takes the lock of the process's memory. Another of its threads may hold that while it
/// waits for the very call that is being served, so the wait has an end.
fn command_line(process: u32) -> Option<String> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let reader = std::thread::Builder::new().spawn(move || sender.send(read(process, "cmdline")));
    reader.ok()?;
    receiver.recv_timeout(ARGUMENTS_WITHIN).ok()?
}

fn split_words(line: &str) -> Vec<&str> {
    let line = line.trim_end_matches('\0');
    // A title is one string, with spaces.
    let separator = if line.contains('\0') { '\0' } else { ' ' };
    line.split(separator).take(WORDS_READ).collect()
}

fn without_version(name: &str) -> &str {
    name.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.')
}

fn is_interpreter(name: &str) -> bool {
    INTERPRETERS.contains(&without_version(name))
}

fn is_tool(name: &str) -> bool {
    TOOLS.split(' ').any(|tool| tool == without_version(name))
}

/// The name of a script that is installed as a program.
fn installed(path: &str) -> Option<&str> {
    let path = Path::new(path);
    let folder = path.parent()?.file_name()?;
    (folder == "bin" || folder == ".bin").then_some(path.file_name()?.to_str()?)
}

fn name_for(name: &str, arguments: &[&str]) -> String {
    let name = match arguments {
        ["-m", module, ..] if without_version(name) == "python" => module,
        [script, ..]
            if !script.starts_with('-') && (is_interpreter(name) || SHELLS.contains(&name)) =>
        {
            installed(script).unwrap_or(name)
        }
        _ => name,
    };
    let is_known = |word: &&&str| SUBCOMMANDS.split(' ').any(|known| known == **word);
    match arguments.iter().find(is_known) {
        Some(subcommand) if is_tool(name) => format!("{name} {subcommand}"),
        _ => name.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_the_program_and_a_known_subcommand_and_no_other_argument() {
        for (name, line, wanted) in [
            (
                "git",
                "git\0-c\0token=secret\0commit\0-m\0add\0",
                "git commit",
            ),
            ("git", "git\0secret-alias\0", "git"),
            ("npm", "npm install secret\0\0\0", "npm install"),
            (
                "pip3",
                "/v/bin/python3\0/v/bin/pip3\0install\0secret\0",
                "pip3 install",
            ),
            (
                "python3.11",
                "python\0-m\0pip\0install\0secret\0",
                "pip install",
            ),
            ("python3", "python3\0secret.py\0install\0", "python3"),
            ("python3", "python3\0-c\0a/bin/secret\0", "python3"),
            (
                "node",
                "node\0/p/node_modules/.bin/prettier\0-w\0.\0",
                "prettier",
            ),
            ("sh", "sh\0-c\0git commit\0", "sh"),
        ] {
            assert_eq!(name_for(name, &split_words(line)[1..]), wanted);
        }
    }
}

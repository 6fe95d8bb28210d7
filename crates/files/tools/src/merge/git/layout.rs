//! What each of git's own files is for.
//!
//! git runs what its hooks, its configuration and an unfinished rebase say, outside any sandbox. So
//! this lists what is known to be only data, and all else is suspect.

use annal_rows::path;

pub const FOLDER: &[u8] = b".git";
const STATE_FOLDERS: [&[u8]; 3] = [b"logs", b"refs", b"reftable"];
const STATE_FILES: &str = "AUTO_MERGE COMMIT_EDITMSG HEAD MERGE_MODE MERGE_MSG MERGE_RR SQUASH_MSG \
    description gitdir index info/exclude info/sparse-checkout locked packed-refs shallow";
const HARMLESS_SETTINGS: &str = "branch.merge branch.remote core.bare core.filemode core.ignorecase \
    core.logallrefupdates core.precomposeunicode core.repositoryformatversion core.symlinks \
    core.sharedrepository extensions.objectformat extensions.refstorage \
    receive.denynonfastforwards remote.fetch remote.mirror remote.tagopt remote.url \
    submodule.active submodule.url user.email user.name";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A folder that has some of the others.
    Way,
    /// A folder of files that are named by their content.
    Objects,
    /// Refs, the index, and what goes with them.
    State,
    Settings,
    /// Where a worktree finds its repository.
    CommonFolder,
    /// It is of no use elsewhere.
    Leftover,
    Suspect,
}

/// Whether a path is a `.git`, or is inside one.
pub fn is_own(path: &[u8]) -> bool {
    path::names(path).any(|name| name == FOLDER)
}

/// The path is from the folder of a repository, a submodule or a worktree.
pub fn role_of(path: &[u8]) -> Role {
    let path = path.strip_prefix(b"/").unwrap_or(path);
    let first = path::names(path).next().unwrap_or_default();
    let is_state = STATE_FOLDERS.contains(&first)
        || STATE_FILES.split(' ').any(|name| name.as_bytes() == path)
        || (first == path && (path.ends_with(b"_HEAD") || path.starts_with(b"sharedindex.")));
    match path {
        b"" | b"info" | b"lfs" | b"modules" | b"worktrees" => Role::Way,
        b"objects" | b"lfs/objects" => Role::Objects,
        b"config" => Role::Settings,
        b"commondir" => Role::CommonFolder,
        b"gc.log" | b"gc.pid" | b"info/refs" => Role::Leftover,
        _ if path.ends_with(b".lock") || (first == b"hooks" && path.ends_with(b".sample")) => {
            Role::Leftover
        }
        _ if is_state => Role::State,
        _ => Role::Suspect,
    }
}

/// Whether a file says where the refs are, or what is staged. The path is from `.git`, and worktrees
/// and submodules have theirs further down.
pub fn shows_work(path: &[u8]) -> bool {
    let has = |folder: &[u8]| path::names(path).any(|name| name == folder);
    let is_head = matches!(
        path::names(path).last(),
        Some(b"HEAD" | b"index" | b"packed-refs")
    );
    !path.starts_with(b"/logs/")
        && !path.ends_with(b".lock")
        && (is_head || has(b"refs") || has(b"reftable"))
        && path != b"/info/refs"
}

/// Whether an entry holds objects, and not a list of them or a way to others. The path is from
/// their folder.
pub fn holds_objects(path: &[u8]) -> bool {
    let is_hash = |name: &[u8]| name.iter().all(u8::is_ascii_hexdigit);
    match path::names(path).collect::<Vec<_>>()[..] {
        [b"pack" | b"info"] => true,
        [b"pack", name] => name.starts_with(b"pack-"),
        ref names => names.iter().all(|name| is_hash(name)),
    }
}

/// Whether a configuration has only what `git init` and `git clone` write.
pub fn is_harmless_config(text: &str) -> bool {
    let mut section = String::new();
    text.lines().map(str::trim).all(|line| {
        if line.is_empty() || line.starts_with(['#', ';']) {
            return true;
        } else if let Some(header) = line
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
        {
            section = header.split(' ').next().unwrap_or_default().to_lowercase();
            let is_no_extension = header.contains(' ') && section == "extensions";
            return !header.contains([']', '\\']) && !is_no_extension;
        }
        let (key, value) = line.split_once('=').unwrap_or((line, ""));
        let setting = format!("{section}.{}", key.trim().to_lowercase());
        // `NAME::` makes git run a helper.
        let is_plain =
            !value.contains(['\\', '"']) && !value.contains("::") && !value.trim().starts_with('-');
        is_plain && HARMLESS_SETTINGS.split(' ').any(|known| known == setting)
    })
}

/// The size of an object's name, by a repository's configuration.
pub fn hash_bytes(config: &str) -> usize {
    let mut settings = config.lines().filter_map(|line| line.split_once('='));
    match settings.rfind(|(key, _)| key.trim().eq_ignore_ascii_case("objectformat")) {
        Some((_, format)) if format.trim().starts_with("sha256") => 32,
        _ => 20,
    }
}

/// Whether a file is of an unfinished command, and makes sense only with its own `HEAD`. The path is
/// as for [`role_of`].
pub fn is_unfinished(path: &[u8]) -> bool {
    let first = path::names(path).next().unwrap_or_default();
    let starts: [&[u8]; 4] = [b"rebase-", b"sequencer", b"BISECT_", b"MERGE_"];
    starts.iter().any(|start| first.starts_with(start))
}

/// Whether a `.git` that is a file leads to a worktree or a submodule of a real one, whose hooks and
/// configuration no merge has brought.
pub fn is_harmless_pointer(text: &str) -> bool {
    let target = text
        .strip_prefix("gitdir: ")
        .map(|rest| rest.trim_end_matches(['\r', '\n']));
    let inside = target.and_then(|target| {
        format!("/{target}")
            .rsplit_once("/.git/")
            .map(|(_, rest)| rest.to_owned())
    });
    inside.is_some_and(|inside| {
        let is_plain = |name: &str| {
            !matches!(name, "" | "." | ".." | "objects" | "lfs")
                && !STATE_FOLDERS.contains(&name.as_bytes())
        };
        (inside.starts_with("worktrees/") || inside.starts_with("modules/"))
            && inside.split('/').all(is_plain)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_clone_writes_is_harmless() {
        let cloned =
            "[core]\r\n\tbare = false\r\n# a remark\n[remote \"origin\"]\n\turl = git@host:a/b\n";
        assert!(is_harmless_config(cloned));
        for more in [
            "[core]\nfsmonitor = x",
            "[CORE]\nHooksPath = x",
            "[core] pager = x]",
            "[include]\npath = x",
            "url = ext::sh",
            "url = a\\\n[user]\n",
            "uploadpack = x",
        ] {
            assert!(!is_harmless_config(&format!("{cloned}{more}")), "{more}");
        }
    }

    #[test]
    fn a_pointer_must_lead_into_a_repository() {
        for (target, is_harmless) in [
            ("/p/.git/worktrees/fix\n", true),
            ("../../.git/modules/lib/a\n", true),
            ("../made", false),
            ("../made.git/modules/a", false),
            ("../.git/modules/../../made", false),
            ("../.git/modules/a/refs/made", false),
            ("../.git/refs/made", false),
        ] {
            assert_eq!(
                is_harmless_pointer(&format!("gitdir: {target}")),
                is_harmless,
                "{target}"
            );
        }
    }
}

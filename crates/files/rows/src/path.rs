//! A path from a volume's root, as bytes: empty for the root, and otherwise `/a/b`.

pub fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    [folder, b"/", name].concat()
}

/// The folder and the last name; `None` for the root.
pub fn split(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let slash = path.iter().rposition(|byte| *byte == b'/')?;
    Some((&path[..slash], &path[slash + 1..]))
}

pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
    path.split(|byte| *byte == b'/')
        .filter(|name| !name.is_empty())
}

/// The rest of a path that is at or below a folder.
pub fn below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    path.strip_prefix(folder)
        .filter(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

/// For a message.
pub fn show(path: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(if path.is_empty() { b"/" } else { path })
}

/// The names under which editors keep a swap file, a lock or the last version.
pub fn is_temporary(name: &[u8]) -> bool {
    let starts = [
        &b".#"[..],
        b".~lock.",
        b"~$",
        b".goutputstream-",
        b".fuse_hidden",
        b".nfs0",
    ];
    let ends = [
        &b"~"[..],
        b".swp",
        b".swo",
        b".swx",
        b".kate-swp",
        b".crswap",
        b"___jb_tmp___",
        b"___jb_old___",
    ];
    starts.iter().any(|start| name.starts_with(start))
        || ends.iter().any(|end| name.ends_with(end))
        || matches!(name, [b'#', .., b'#'] | b"4913")
}

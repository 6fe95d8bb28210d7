//! `annal du`.

use std::ffi::OsStr;

use annal_api::Result;
use annal_api::commands::{self as api, Measured};
use annal_api::text::{printable, show_size};
use annal_volume::{Holder, Space, SpaceUse};
use serde_json::json;

use crate::cli::Global;
use crate::output::{quoted, say, warn, with_path};
use crate::target::Target;

const LINES_SHOWN: usize = 20;

pub fn run(flags: &Global, typed: &OsStr, why: bool) -> Result<()> {
    let (target, path) = Target::path(flags, typed)?;
    let measured = target.get(api::MeasureSpace { path: path.clone() })?;
    if why {
        show_holders(flags, &target, &measured);
    } else {
        show_entries(flags, &target, &path, &measured.used);
    }
    if measured.used.is_estimate && !flags.json {
        warn("These are estimates, from a sample of the content.");
    }
    Ok(())
}

fn show_entries(flags: &Global, target: &Target, folder: &[u8], used: &SpaceUse) {
    let has_trash = used.total.trash > 0;
    let columns = |cells: [String; 6]| {
        let shown = cells
            .iter()
            .enumerate()
            .filter(|(at, _)| *at != 4 || has_trash);
        shown
            .map(|(_, cell)| format!("{cell:>10}"))
            .collect::<Vec<_>>()
            .join("  ")
    };
    if !flags.json {
        say(columns(
            [
                "present",
                "history",
                "snapshots",
                "branches",
                "trash",
                "total",
            ]
            .map(String::from),
        ));
    }
    let entries = used
        .entries
        .iter()
        .take(if flags.json { usize::MAX } else { LINES_SHOWN });
    let entries = entries.map(|(name, space)| ([folder, b"/", name].concat(), space));
    for (path, space) in [(folder.to_vec(), &used.total)].into_iter().chain(entries) {
        let Space {
            present,
            history,
            snapshots,
            branches,
            trash,
        } = *space;
        let path = target.show(&path);
        if flags.json {
            let sizes = json!({
                "present_bytes": present,
                "history_bytes": history,
                "snapshot_bytes": snapshots,
                "branch_bytes": branches,
                "trash_bytes": trash,
                "estimate": used.is_estimate,
            });
            say(with_path(sizes, "path", &path));
        } else {
            let sizes =
                columns([present, history, snapshots, branches, trash, space.sum()].map(show_size));
            say(format!(
                "{sizes}  {}",
                printable(if path.is_empty() { b"/" } else { &path })
            ));
        }
    }
}

fn show_holders(flags: &Global, target: &Target, Measured { used, trash }: &Measured) {
    let program = target.program();
    let root = quoted(&target.show_whole(b""));
    if used.holders.is_empty() && !flags.json {
        say("Only the present holds any space.");
    }
    for (holder, bytes) in used.holders.iter().take(LINES_SHOWN) {
        // A name may start with a dash.
        let last = |name: &str| {
            format!(
                "{}{}",
                if name.starts_with('-') { "-- " } else { "" },
                quoted(name.as_bytes())
            )
        };
        let (kind, name, command) = match holder {
            Holder::Name(path) => {
                let path = target.show_whole(path);
                let command = format!("{program} forget --past {}", quoted(&path));
                ("history", path, command)
            }
            Holder::Snapshot(name) => (
                "snapshot",
                name.clone().into(),
                format!("{program} snapshot delete {root} {}", last(name)),
            ),
            Holder::Branch(name) if name == "main" => continue,
            Holder::Branch(name) => (
                "branch",
                name.clone().into(),
                format!("{program} branch delete {root} {}", last(name)),
            ),
            Holder::Trash(id) => {
                let name = trash
                    .iter()
                    .find(|info| info.id == *id)
                    .map_or("", |info| &info.name);
                (
                    "trash",
                    name.into(),
                    format!("{program} trash empty {root} '#{}'", id.0),
                )
            }
        };
        if flags.json {
            say(with_path(
                json!({ "kind": kind, "bytes": bytes, "command": command, "estimate": used.is_estimate }),
                "name",
                &name,
            ));
        } else {
            say(format!(
                "{:>10}  {kind:<8}  {}\n{:22}{command}",
                show_size(*bytes),
                printable(&name),
                ""
            ));
        }
    }
}

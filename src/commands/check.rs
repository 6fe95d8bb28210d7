//! `annal check`.

use std::ffi::OsStr;
use std::path::PathBuf;

use annal_api::text::{printable, show_size};
use annal_api::{Failure, Result, commands as api, state};
use annal_env::Env;
use annal_volume::{Damage, Report, Sample};
use serde_json::json;

use super::Answer;
use crate::cli::Global;
use crate::output::{say, with_path};
use crate::target::Target;
use crate::units::count;

/// Where the last sample of a volume ended, so that the next goes on from there.
struct Cursor(PathBuf);

impl Cursor {
    fn of(target: &Target) -> Result<Self> {
        let name = match target.unmounted_volume() {
            Some(location) => location.as_bytes().to_vec(),
            None => target.show_whole(b""),
        };
        let name = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&name));
        Ok(Self(state::root()?.join("samples").join(name)))
    }

    /// The first is by chance, for machines that keep no state.
    fn sample(&self, share: f64) -> Sample {
        let kept = std::fs::read_to_string(&self.0)
            .ok()
            .and_then(|text| text.parse().ok());
        let by_chance = || f64::from(u16::from_le_bytes(Env::system().random())) / 65536.0;
        let start = kept
            .filter(|start| (0.0..1.0).contains(start))
            .unwrap_or_else(by_chance);
        Sample { start, share }
    }

    fn advance(&self, sample: Sample) -> std::io::Result<()> {
        state::make_private(self.0.parent().expect("it is in a folder"))?;
        std::fs::write(&self.0, (sample.start + sample.share).fract().to_string())
    }
}

pub fn run(flags: &Global, typed: &OsStr, repair: bool, share: Option<f64>) -> Result<Answer> {
    check(flags, &Target::volume(flags, typed)?, repair, share)
}

pub fn check(flags: &Global, target: &Target, repair: bool, share: Option<f64>) -> Result<Answer> {
    let cursor = Cursor::of(target)?;
    let sample = share.map_or(Sample::ALL, |share| cursor.sample(share));
    let report = target.get(api::Check { repair, sample })?;
    // Damage is found again until it is put right.
    if share.is_some() && report.is_whole() {
        cursor
            .advance(sample)
            .map_err(|error| Failure::at(&cursor.0, error))?;
    }
    if flags.json {
        show_json(target, &report)
    } else {
        show(target, &report, repair)
    }
    Ok(if report.is_whole() {
        Answer::Yes
    } else {
        Answer::No
    })
}

fn show_json(target: &Target, report: &Report) {
    for (fault, repaired) in &report.faults {
        say(
            json!({ "kind": "fault", "store": fault.location, "object": fault.object, "problem": fault.problem, "repaired": repaired }),
        );
    }
    for Damage {
        path,
        branch,
        present,
        versions,
    } in &report.damage
    {
        say(with_path(
            json!({ "kind": "damage", "branch": branch, "present": present, "versions": versions }),
            "path",
            &target.show(path),
        ));
    }
    say(
        json!({ "kind": "summary", "whole": report.is_whole(), "objects": report.objects, "bytes": report.bytes, "unread_bytes": report.unread_bytes, "incomplete": report.incomplete }),
    );
}

fn show(target: &Target, report: &Report, repair: bool) {
    for (fault, repaired) in &report.faults {
        let line = format!(
            "{}: {}: {}{}",
            fault.location,
            fault.object,
            fault.problem,
            if *repaired { " (repaired)" } else { "" }
        );
        say(printable(line.as_bytes()));
    }
    for Damage {
        path,
        branch,
        present,
        versions,
    } in &report.damage
    {
        let parts: Vec<String> = present
            .then(|| "now".into())
            .into_iter()
            .chain(versions.iter().map(|number| format!("v{number}")))
            .collect();
        let parts = if parts.is_empty() {
            "between two versions".into()
        } else {
            parts.join(", ")
        };
        let branch = branch.as_ref().map_or(String::new(), |branch| {
            format!(" on the branch {}", printable(branch.as_bytes()))
        });
        say(format!(
            "unreadable in part: {} ({parts}){branch}",
            printable(&target.show(path))
        ));
    }
    if let Some(reason) = &report.incomplete {
        say(format!(
            "not everything could be checked: {}",
            printable(reason.as_bytes())
        ));
    }
    let verdict = match report.damage.len() {
        _ if report.is_whole() && report.unread_bytes > 0 => format!(
            "No damage was found. The other {} are there, and were not read.",
            show_size(report.unread_bytes)
        ),
        _ if report.is_whole() => "The volume is whole.".into(),
        0 if report.incomplete.is_some() => "The volume is damaged.".into(),
        0 if repair => "Every file can be read, but not everything could be repaired.".into(),
        0 => "Every file can be read. Reconnect or replace any store that is away, and run \
             `annal check --repair`."
            .into(),
        files => format!(
            "Damage affects {}. Writing the same content again, from any copy, heals it.",
            count(files as u64, "file")
        ),
    };
    say(format!(
        "Checked {} in {}. {verdict}",
        show_size(report.bytes),
        count(report.objects, "object")
    ));
}

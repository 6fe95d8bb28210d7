//! `annal alarm`.

use annal_api::Result;
use annal_api::commands::{self as api, AlarmReply};
use annal_api::text::{describe_alarm, printable};
use annal_volume::{Alarm, DecoyInfo, RuinedFile};
use serde_json::{Value, json};

use crate::cli::{self, Global};
use crate::output::{local_minute, quoted, say, timestamp, with_path};
use crate::target::Target;

pub fn run(flags: &Global, alarm: &cli::Alarm) -> Result<()> {
    if let Some(decoy) = &alarm.decoy {
        // The path names its volume too.
        let (target, path) = Target::path(flags, decoy)?;
        return target.run(api::SetDecoy {
            path,
            is_decoy: !alarm.remove,
        });
    }
    let target = Target::volume(flags, &alarm.target.target)?;
    if alarm.clear {
        return target.run(api::ClearAlarm {
            proof: target.offered_proof()?,
        });
    }
    let mut raised = None;
    let mut has_files = false;
    target.ask(api::ShowAlarm, |reply| match reply {
        AlarmReply::Alarm(alarm) => show_alarm(flags, &target, raised.insert(alarm)),
        AlarmReply::Ruined(file) => {
            if !std::mem::replace(&mut has_files, true) && !flags.json {
                say(
                    "These bring back the last good version of each file that it was seen to ruin:",
                );
            }
            show_ruined(flags, &target, &file);
        }
        AlarmReply::Decoy(decoy) => show_decoy(flags, &target, &decoy),
    })?;
    match raised {
        _ if flags.json => {}
        None => say("There is no alarm."),
        Some(_) => say("No history is thinned until `annal alarm --clear`."),
    }
    Ok(())
}

pub fn as_json(alarm: &Alarm) -> Value {
    json!({
        "time": timestamp(alarm.time).to_string(),
        "program": alarm.program,
        "snapshot": alarm.snapshot,
        "cause": if alarm.is_for_decoy { "decoy" } else { "damage" },
    })
}

fn show_alarm(flags: &Global, target: &Target, alarm: &Alarm) {
    let user = target.user_name(alarm.user);
    if flags.json {
        let mut object = as_json(alarm);
        object["kind"] = json!("alarm");
        object["user"] = json!(user);
        return say(object);
    }
    say(printable(
        format!(
            "{}, run by {user}: {}.",
            local_minute(alarm.time),
            describe_alarm(alarm)
        )
        .as_bytes(),
    ));
    let root = target.show_whole(b"");
    let then = quoted(
        &[
            root.strip_suffix(b"/").unwrap_or(&root),
            b"/.@@",
            alarm.snapshot.as_bytes(),
        ]
        .concat(),
    );
    let program = target.program();
    say("Stop the program first. These show all that has changed since, and put it back:");
    say(format!(
        "  {program} diff --name-status {then}\n  {program} restore {then}"
    ));
}

fn show_ruined(flags: &Global, target: &Target, file: &RuinedFile) {
    let path = target.show(&file.path);
    let branch = file
        .branch
        .as_ref()
        .map_or(String::new(), |branch| format!("{branch},"));
    let last_good = [&path[..], format!("@@{branch}v{}", file.version).as_bytes()].concat();
    if flags.json {
        let object = json!({ "kind": "file", "branch": file.branch, "version": file.version, "time": timestamp(file.time).to_string(), "program": file.program });
        say(with_path(
            with_path(object, "path", &path),
            "last_good",
            &last_good,
        ));
    } else {
        say(format!(
            "  {} restore {}",
            target.program(),
            quoted(&last_good)
        ));
    }
}

fn show_decoy(flags: &Global, target: &Target, DecoyInfo { path, branch }: &DecoyInfo) {
    let path = target.show(path);
    if flags.json {
        return say(with_path(
            json!({ "kind": "decoy", "branch": branch }),
            "path",
            &path,
        ));
    }
    let place = branch
        .as_ref()
        .map_or(String::new(), |branch| format!(" on the branch {branch}"));
    say(format!(
        "{} is a decoy{}.",
        printable(&path),
        printable(place.as_bytes())
    ));
}

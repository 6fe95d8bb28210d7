//! `annal status`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use annal_api::commands::StatusReply;
use annal_api::text::{describe_alarm, printable, show_size};
use annal_api::{MountPoint, Result, commands as api, mounts, stores, this_user};
use annal_client::Report;
use annal_offline::PinsReport;
use annal_volume::{ConflictInfo, Health, Outlook, Status};
use serde_json::{Value, json};

use crate::cli::Global;
use crate::output::{local_minute, say, timestamp, warn, with_path};
use crate::target::Target;
use crate::units::count;

#[derive(Default)]
struct Facts {
    pid: Option<u32>,
    points: Vec<MountPoint>,
    /// `None` if the server was not asked, or did not answer.
    status: Option<Status>,
    link: Option<(String, Report)>,
    clients: Option<Vec<String>>,
    outlook: Option<Outlook>,
    pins: Option<PinsReport>,
    conflicts: Vec<ConflictInfo>,
}

fn is_outside_any_volume() -> bool {
    std::env::current_dir().is_ok_and(|here| {
        let store = stores::connect(&here.to_string_lossy());
        mounts::containing(&here).is_none() && annal_log::volume_id(&*store).is_err()
    })
}

fn list_mounts(flags: &Global) -> Result<()> {
    let is_own = |mount: &mounts::MountInfo| {
        mount.uid == this_user().uid && mount.source != mounts::JOBS_SOURCE
    };
    let own: Vec<PathBuf> = mounts::all()
        .into_iter()
        .filter(is_own)
        .map(|mount| mount.point)
        .collect();
    if own.is_empty() && super::service::last_runs().is_empty() {
        warn("You have nothing mounted. `annal adopt` and `annal mount --create` make a volume.");
    }
    for point in own {
        let mut status = None;
        let mut source = None;
        let asked = Target::volume(flags, point.as_os_str()).and_then(|target| {
            target.ask(api::ShowStatus, |reply| match reply {
                StatusReply::Link(url, _) => source = Some(url),
                StatusReply::Volume(own) => status = Some(own),
                _ => {}
            })
        });
        let store = status.as_ref().and_then(|status| status.stores.first());
        let source = source.or(store.map(|store| store.location.clone()));
        let health = status.as_ref().map(|status| status.health);
        let problem = asked.err().map(|failure| failure.cause().to_owned());
        let problem = problem.or(status.and_then(|status| status.problem));
        let point = point.as_os_str().as_bytes();
        if flags.json {
            let object = json!({ "health": health, "problem": problem, "volume": source });
            say(with_path(object, "mount", point));
            continue;
        }
        let health = health.map_or("unknown".into(), |health| health.to_string());
        let remarks = [source, problem]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(": ");
        say(format!(
            "{:<28}  {health:<9}  {}",
            printable(point),
            printable(remarks.as_bytes())
        ));
    }
    Ok(())
}

fn list_backups(flags: &Global) {
    for (run, problem) in super::service::last_runs() {
        if flags.json {
            let succeeded = run.succeeded.map(|time| timestamp(time).to_string());
            say(
                json!({ "backup": run.source, "volume": run.volume, "succeeded": succeeded, "problem": problem }),
            );
            continue;
        }
        let last = match run.succeeded {
            Some(time) => format!("last succeeded at {}", local_minute(time)),
            None => "has not succeeded yet".into(),
        };
        let problem = problem.map_or(String::new(), |problem| format!("; {problem}"));
        say(printable(
            format!(
                "The backup of {} to {} {last}{problem}.",
                run.source, run.volume
            )
            .as_bytes(),
        ));
    }
}

pub fn run(flags: &Global, target: &OsStr) -> Result<()> {
    if target == "." && flags.volume.is_none() && is_outside_any_volume() {
        list_mounts(flags)?;
        list_backups(flags);
        return Ok(());
    }
    for (run, problem) in super::service::last_runs() {
        if let Some(problem) = problem {
            warn(&printable(
                format!("warning: the backup of {}: {problem}", run.source).as_bytes(),
            ));
        }
    }
    let mut facts = Facts::default();
    let target = Target::volume(flags, target)?;
    let asked = target.ask(api::ShowStatus, |reply| match reply {
        StatusReply::Pins(pins) => facts.pins = Some(pins),
        StatusReply::Conflict(conflict) => facts.conflicts.push(conflict),
        StatusReply::Daemon(daemon) => {
            facts.pid = Some(daemon.pid);
            facts.points = daemon.mounts;
        }
        StatusReply::Link(url, report) => facts.link = Some((url, report)),
        StatusReply::Clients(clients) => facts.clients = Some(clients),
        StatusReply::Outlook(outlook) => facts.outlook = Some(outlook),
        StatusReply::Volume(status) => facts.status = Some(status),
    });
    // A remote mount has a status of its own, which matters most when its server is away.
    let (health, problem) = match (&facts.status, &facts.link, asked) {
        (_, None, Err(failure)) => return Err(failure),
        _ if let Some(problem) = facts
            .pins
            .as_ref()
            .and_then(|pins| problem_of(&target, pins)) =>
        {
            (Health::Degraded, Some(problem))
        }
        (_, _, Err(failure)) => (Health::Degraded, Some(failure.cause().into())),
        (_, Some((_, link)), _) if !link.is_connected => (
            Health::Degraded,
            Some(
                link.refusal
                    .as_ref()
                    .map_or("the server cannot be reached".into(), |refusal| {
                        refusal.cause.clone()
                    }),
            ),
        ),
        (_, Some((_, link)), _) if link.awaits_room => {
            (Health::Degraded, Some("the volume is full".into()))
        }
        (status, ..) => status.as_ref().map_or((Health::Ok, None), |status| {
            (status.health, status.problem.clone())
        }),
    };
    let pending_bytes = facts
        .status
        .as_ref()
        .map_or(0, |status| status.pending_bytes)
        + facts
            .link
            .as_ref()
            .map_or(0, |(_, link)| link.pending_bytes)
        + facts.pins.as_ref().map_or(0, |pins| pins.unsent_bytes);
    if flags.json {
        show_json(&target, &facts, (health, problem), pending_bytes)
    } else {
        show(&target, &facts, (health, problem), pending_bytes)
    }
    Ok(())
}

fn problem_of(target: &Target, pins: &PinsReport) -> Option<String> {
    match (&pins.refusal, &pins.blocked_by) {
        (Some(refusal), _) => Some(format!("pinned folders are not synced: {}", refusal.cause)),
        _ if !pins.is_connected => {
            Some("the server cannot be reached, so only pinned folders can be used".into())
        }
        _ if let Some(why) = &pins.unfetched => Some(format!(
            "what others have changed in pinned folders is not fetched: {}",
            why.cause
        )),
        (_, Some(path)) => Some(format!(
            "what others have changed in pinned folders waits until {} is closed here",
            String::from_utf8_lossy(&target.show_whole(path))
        )),
        _ => None,
    }
}

fn show_json(
    target: &Target,
    facts: &Facts,
    (health, problem): (Health, Option<String>),
    pending_bytes: u64,
) {
    let mut object = facts
        .status
        .as_ref()
        .map_or(json!({ "stored_bytes": null }), |status| json!(status));
    object["stores"] = facts
        .status
        .iter()
        .flat_map(|status| &status.stores)
        .map(super::store::as_json)
        .collect();
    object["health"] = json!(health);
    object["problem"] = json!(problem);
    object["pending_bytes"] = json!(pending_bytes);
    object["pid"] = json!(facts.pid);
    object["mounts"] = facts
        .points
        .iter()
        .map(|point| point.0.to_string_lossy())
        .collect();
    object["alarm"] = Value::Null;
    if let Some(outlook) = &facts.outlook {
        let time = |time: Option<i64>| json!(time.map(|time| timestamp(time).to_string()));
        object["alarm"] = json!(outlook.alarm.as_ref().map(super::alarm::as_json));
        object["moments_since"] = time(outlook.moments_since);
        object["saves_since"] = time(outlook.saves_since);
        object["saves_trimmed_until"] = time(outlook.saves_trimmed_until);
        object["trash"] = json!(outlook.trashed);
    }
    object["conflicts"] = facts
        .conflicts
        .iter()
        .map(|conflict| super::pin::conflict_as_json(target, conflict))
        .collect();
    if let Some(pins) = &facts.pins {
        let paths = pins.pins.iter().filter_map(|pin| pin.path.as_ref());
        object["pins"] = paths
            .map(|path| String::from_utf8_lossy(&target.show_whole(path)).into_owned())
            .collect();
    }
    if let Some(clients) = &facts.clients {
        object["clients"] = json!(clients);
    }
    if let Some((url, link)) = &facts.link {
        object["server"] = json!({ "url": url, "user": link.user, "connected": link.is_connected, "round_trips": link.round_trips, "round_trip_micros": link.round_trip_micros });
        let of_pins = facts.pins.as_ref().and_then(|pins| pins.unsent_since);
        let since = of_pins.into_iter().chain(link.pending_since).min();
        object["unsent_since"] = json!(since.map(|time| timestamp(time).to_string()));
        object["unsent_branches"] = json!(link.unsent_branches);
        object["dropped_changes"] = json!(link.dropped_changes);
    }
    say(object);
}

fn show(
    target: &Target,
    facts: &Facts,
    (health, problem): (Health, Option<String>),
    pending_bytes: u64,
) {
    let line = |text: String| say(printable(text.as_bytes()));
    line(format!(
        "health   {health}{}",
        problem.map_or(String::new(), |problem| format!(": {problem}"))
    ));
    if let Some(alarm) = facts
        .outlook
        .as_ref()
        .and_then(|outlook| outlook.alarm.as_ref())
    {
        line(format!(
            "alarm    {}: {}",
            local_minute(alarm.time),
            describe_alarm(alarm)
        ));
    }
    for point in &facts.points {
        say(format!(
            "mounted  {} (process {})",
            printable(point.0.as_os_str().as_bytes()),
            facts.pid.unwrap_or(0)
        ));
    }
    if let Some((url, link)) = &facts.link {
        let distance = if link.is_connected {
            format!(", {:.1} ms away", link.round_trip_micros as f64 / 1000.0)
        } else {
            String::new()
        };
        let user = if link.user.is_empty() {
            String::new()
        } else {
            format!(" as {}", link.user)
        };
        line(format!("server   {url}{user}{distance}"));
        if let Some(since) = link.pending_since {
            say(format!(
                "unsent   {}, since {}",
                show_size(link.pending_bytes),
                local_minute(since)
            ));
        }
        for loss in losses(link) {
            line(format!("unsent   {loss}"));
        }
    }
    if let Some(pins) = &facts.pins {
        for pin in &pins.pins {
            let path = pin
                .path
                .as_ref()
                .map(|path| printable(&target.show_whole(path)));
            say(format!(
                "pinned   {}",
                path.unwrap_or("a folder that is gone".into())
            ));
        }
        if let Some(unsent) = super::pin::describe_unsent(pins) {
            say(format!("unsent   {unsent}"));
        }
        if let Some(refusal) = &pins.refusal {
            line(format!("hint     {}", super::pin::way_out(&refusal.hint)));
        } else if let Some(why) = &pins.unfetched {
            line(format!("hint     {}, and then run `annal sync`", why.hint));
        }
    }
    for conflict in &facts.conflicts {
        say(format!(
            "conflict {}",
            super::pin::describe_conflict(target, conflict)
        ));
    }
    for clients in facts.clients.iter() {
        line(format!(
            "clients  {}",
            if clients.is_empty() {
                "none".into()
            } else {
                clients.join(" ")
            }
        ));
    }
    say(format!("pending  {}", show_size(pending_bytes)));
    let Some(status) = &facts.status else { return };
    say(format!("stored   {}", show_size(status.stored_bytes)));
    if let Some(bytes) = status.free_bytes {
        let warning = if status.is_nearly_full {
            ", so it is nearly full; `annal du --why` shows what to free"
        } else {
            ""
        };
        say(format!("free     {}{warning}", show_size(bytes)));
    }
    if let Some(outlook) = &facts.outlook {
        show_outlook(outlook);
    }
    for why in status.retention_paused.iter() {
        line(format!("paused   no history is thinned: {why}"));
    }
    let members = status
        .stores
        .iter()
        .filter(|store| store.role == annal_log::StoreRole::Member)
        .count();
    if members > 0 {
        say(format!(
            "needs    {} of {}",
            status.need,
            count(members as u64, "store")
        ));
    }
    for store in status.stores.iter() {
        say(format!("store    {}", super::store::describe(store)));
    }
}

fn show_outlook(outlook: &Outlook) {
    let since = |time: Option<i64>| time.map_or("the start".into(), local_minute);
    say(format!(
        "moments  every one since {}",
        since(outlook.moments_since)
    ));
    let exception = outlook.saves_trimmed_until.map(|time| {
        format!(
            ", and of the names that cost most since {}",
            local_minute(time)
        )
    });
    say(format!(
        "saves    every one since {}{}",
        since(outlook.saves_since),
        exception.unwrap_or_default()
    ));
    if outlook.trashed > 0 {
        say(format!("trash    {}", count(outlook.trashed, "thing")));
    }
}

pub fn losses(link: &Report) -> impl Iterator<Item = String> {
    let mut lines = Vec::new();
    for branch in &link.unsent_branches {
        lines.push(format!(
            "some changes went to the branch {branch}; see .@@{branch}"
        ));
    }
    if link.awaits_room {
        lines.push(
            "the volume is full, so some changes are only in this mount; free some space".into(),
        );
    }
    if link.dropped_changes > 0 {
        lines.push(format!(
            "the server could not keep {}",
            count(link.dropped_changes, "change")
        ));
    }
    lines.into_iter()
}

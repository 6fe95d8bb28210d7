//! `annal trace` and `annal top`.

use std::ffi::OsStr;
use std::io::IsTerminal;
use std::time::Duration;

use annal_api::commands::{Load, Sample};
use annal_api::text::{printable, show_size};
use annal_api::{Result, commands as api};
use annal_volume::Operation;
use serde_json::json;

use crate::cli::{Global, Top};
use crate::output::{emit, local_time, say, show_program, timestamp, warn, with_path};
use crate::target::Target;
use crate::units::count;

fn millis(time: Duration) -> String {
    format!("{:.3}", time.as_secs_f64() * 1e3)
}

fn warn_of_missed(missed: u64) {
    if missed > 0 {
        warn(&format!(
            "warning: {} came too fast to be recorded",
            count(missed, "operation")
        ));
    }
}

pub fn trace(flags: &Global, typed: &OsStr) -> Result<()> {
    let target = Target::volume(flags, typed)?;
    let mut has_begun = flags.json;
    target.ask(api::Trace, |sample| {
        if !std::mem::replace(&mut has_begun, true) {
            say(format!(
                "{:<29}  {:<8}  {:<14}  {:<9}  {:>9}  {:>9}  {:>8}  PATH",
                "TIME", "USER", "PROGRAM", "OPERATION", "WORK ms", "WAIT ms", "BYTES"
            ));
        }
        match sample {
            Sample::Taken(operation) => show_operation(flags, &target, operation),
            Sample::Missed(missed) => warn_of_missed(missed),
            Sample::Pause => {}
        }
    })
}

fn show_operation(
    flags: &Global,
    target: &Target,
    Operation {
        time,
        user,
        program,
        name,
        path,
        branch,
        bytes,
        errno,
        working,
        waiting,
    }: Operation,
) {
    let user = target.user_name(user);
    let path = if branch.is_some() {
        path
    } else {
        target.show_whole(&path)
    };
    let error = errno.map(|errno| {
        annal_volume::Error::Refused(annal_fs::Errno::from_raw_os_error(errno.clamp(1, 4095)))
            .to_string()
    });
    if flags.json {
        let object = json!({
            "time": timestamp(time).to_string(), "user": user, "program": program, "op": name, "branch": branch, "bytes": bytes,
            "result": error.as_deref().unwrap_or("ok"), "errno": errno,
            "working_micros": working.as_micros() as u64, "waiting_micros": waiting.as_micros() as u64,
        });
        return say(with_path(object, "path", &path));
    }
    let bytes = Some(bytes)
        .filter(|bytes| *bytes > 0)
        .map_or(String::new(), |bytes| bytes.to_string());
    let start = format!(
        "{}  {user:<8}  {:<14}  {name:<9}  {:>9}  {:>9}  {bytes:>8}  ",
        local_time(time),
        show_program(program.as_deref()),
        millis(working),
        millis(waiting)
    );
    let end = [
        branch.map(|branch| format!(" on {branch}")),
        error.map(|error| format!(": {error}")),
    ]
    .into_iter()
    .flatten()
    .collect::<String>();
    say(printable(
        &[start.as_bytes(), &path, end.as_bytes()].concat(),
    ));
}

pub fn top(flags: &Global, top: &Top) -> Result<()> {
    let target = Target::volume(flags, &top.target.target)?;
    let mut loads = Vec::new();
    let mut shown = 0;
    target.ask_while(
        api::Top {
            period: top.interval,
        },
        |sample| {
            match sample {
                Sample::Taken(load) => loads.push(load),
                Sample::Missed(missed) => {
                    show_loads(flags, &target, top.interval, std::mem::take(&mut loads));
                    warn_of_missed(missed);
                    shown += 1;
                }
                Sample::Pause => {}
            }
            top.count.is_none_or(|count| count.get() != shown)
        },
    )
}

fn show_loads(flags: &Global, target: &Target, period: Duration, loads: Vec<Load>) {
    let row = |[
        user,
        program,
        calls,
        errors,
        read,
        written,
        working,
        waiting,
        path,
    ]: [&str; 9]| {
        printable(
            format!(
                "{user:<12} {program:<14} {calls:>8} {errors:>6} {read:>10} {written:>10} {working:>10} \
                 {waiting:>10}  {path}"
            )
            .as_bytes(),
        ) + "\n"
    };
    let now = jiff::Timestamp::now();
    let clear = if std::io::stdout().is_terminal() {
        "\x1b[H\x1b[J"
    } else {
        ""
    };
    let heading = format!(
        "{clear}In the {period:?} up to {}:\n",
        local_time(now.as_nanosecond() as i64)
    );
    let mut screen = if flags.json {
        String::new()
    } else {
        heading
            + &row([
                "USER", "PROGRAM", "CALLS", "ERRORS", "READ", "WRITTEN", "WORK ms", "WAIT ms",
                "PATH",
            ])
    };
    for Load {
        user,
        program,
        path,
        operations,
        errors,
        read_bytes,
        written_bytes,
        working,
        waiting,
    } in loads
    {
        let user = target.user_name(user);
        let path = path.map(|path| target.show_whole(&path));
        screen += &if flags.json {
            let object = json!({
                "time": now.to_string(), "user": user, "program": program, "path": null, "operations": operations, "errors": errors,
                "read_bytes": read_bytes, "written_bytes": written_bytes,
                "working_micros": working.as_micros() as u64, "waiting_micros": waiting.as_micros() as u64,
            });
            format!(
                "{}\n",
                path.map_or(object.clone(), |path| with_path(object, "path", &path))
            )
        } else {
            let sizes = [read_bytes, written_bytes].map(show_size);
            let path = path.map_or("(all)".into(), |path| printable(&path));
            row([
                &user,
                &show_program(program.as_deref()),
                &operations.to_string(),
                &errors.to_string(),
                &sizes[0],
                &sizes[1],
                &millis(working),
                &millis(waiting),
                &path,
            ])
        };
    }
    emit(screen.as_bytes());
}

//! `--on-health`: running a command when a volume's health changes, or its alarm is raised.

use std::process::{Command, Stdio};
use std::sync::Weak;
use std::time::Duration;

use annal_api::text::{describe_alarm, printable, show_size};
use annal_api::{ETCD_PASSWORD_VARIABLE, PASSPHRASE_VARIABLE};
use annal_volume::{Health, Volume};

/// The command gets the facts as variables, so no store's or server's words become part of it. One
/// runs at a time.
pub fn watch(volume: Weak<Volume>, command: String) {
    std::thread::spawn(move || {
        let mut last_health = Health::Ok.to_string();
        let mut last_alarm = None;
        while let Some(volume) = volume.upgrade() {
            let status = volume.status();
            let alarm = volume.outlook().alarm;
            let id = volume.log().keys().volume().to_string();
            drop(volume);
            if let Some(new) = alarm.as_ref().filter(|_| alarm != last_alarm) {
                run_health_command(&command, &id, "alarm", &describe_alarm(new));
            }
            last_alarm = alarm;
            let (health, problem) = if status.health == Health::Ok && status.is_nearly_full {
                (
                    "nearly-full".into(),
                    format!("only {} is left", show_size(status.free_bytes.unwrap_or(0))),
                )
            } else {
                (
                    status.health.to_string(),
                    status.problem.unwrap_or_default(),
                )
            };
            if health != last_health {
                run_health_command(&command, &id, &health, &problem);
            }
            last_health = health;
            std::thread::sleep(Duration::from_secs(1));
        }
    });
}

/// Runs the command of `--on-health`.
pub fn run_health_command(command: &str, volume: &str, health: &str, problem: &str) {
    let mut shell = Command::new("sh");
    shell
        .arg("-c")
        .arg(command)
        .stdin(Stdio::null())
        .stdout(std::io::stderr());
    shell
        .env_remove(PASSPHRASE_VARIABLE)
        .env_remove(ETCD_PASSWORD_VARIABLE);
    shell
        .env("ANNAL_HEALTH", health)
        .env("ANNAL_VOLUME", volume);
    match shell
        .env("ANNAL_PROBLEM", printable(problem.as_bytes()))
        .status()
    {
        Ok(ended) if ended.success() => {}
        ended => tracing::warn!("the --on-health command failed: {ended:?}"),
    }
}

//! `--on-health`: running a command when a volume's health changes.

use std::process::{Command, Stdio};
use std::sync::Weak;
use std::time::Duration;

use annal_api::text::printable;
use annal_api::{ETCD_PASSWORD_VARIABLE, PASSPHRASE_VARIABLE};
use annal_volume::{Health, Volume};

/// The command gets the facts as variables, so no store's or server's words become part of it. One
/// runs at a time.
pub fn watch(volume: Weak<Volume>, command: String) {
    std::thread::spawn(move || {
        let mut last = Health::Ok;
        while let Some((status, id)) = volume
            .upgrade()
            .map(|volume| (volume.status(), volume.log().keys().volume()))
        {
            if std::mem::replace(&mut last, status.health) != status.health {
                let mut shell = Command::new("sh");
                shell
                    .arg("-c")
                    .arg(&command)
                    .stdin(Stdio::null())
                    .stdout(std::io::stderr())
                    .env_remove(PASSPHRASE_VARIABLE)
                    .env_remove(ETCD_PASSWORD_VARIABLE);
                shell
                    .env("ANNAL_HEALTH", status.health.to_string())
                    .env("ANNAL_VOLUME", id.to_string());
                match shell
                    .env(
                        "ANNAL_PROBLEM",
                        printable(status.problem.unwrap_or_default().as_bytes()),
                    )
                    .status()
                {
                    Ok(ended) if ended.success() => {}
                    ended => tracing::warn!("the --on-health command failed: {ended:?}"),
                }
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    });
}

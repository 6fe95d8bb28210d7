//! A volume's status in Prometheus's text format.

use std::fmt::Write;

use annal_log::StoreStatus;
use annal_volume::{Health, Status};

/// Stores go by their numbers, since a location may be secret and would need escaping.
pub fn describe(volume: &str, status: &Status, free_bytes: u64) -> String {
    let mut text = String::new();
    let mut add = |name: &str, help: &str, samples: Vec<(String, u64)>| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let _ = writeln!(
            text,
            "# HELP annal_{name} {help}\n# TYPE annal_{name} {kind}"
        );
        for (labels, value) in samples {
            let _ = writeln!(text, "annal_{name}{{volume=\"{volume}\"{labels}}} {value}");
        }
    };
    let one = |value: u64| vec![(String::new(), value)];
    let each_store = |value: fn(&StoreStatus) -> Option<u64>| {
        status
            .stores
            .iter()
            .zip(1..)
            .filter_map(|(store, number)| Some((format!(",store=\"{number}\""), value(store)?)))
            .collect()
    };
    let states = [Health::Ok, Health::Degraded, Health::ReadOnly].map(|state| {
        (
            format!(",state=\"{state}\""),
            (state == status.health).into(),
        )
    });
    add(
        "health",
        "1 for the state that the volume is in.",
        states.into(),
    );
    add(
        "stored_bytes",
        "What the volume takes, with its history.",
        one(status.stored_bytes),
    );
    add("free_bytes", "What can still be written.", one(free_bytes));
    add(
        "pending_bytes",
        "Written, and not yet durable.",
        one(status.pending_bytes),
    );
    add(
        "retention_paused",
        "1 while the alarm is up or the clock is doubted, and no history is thinned.",
        one(status.retention_paused.is_some().into()),
    );
    add(
        "readahead_bytes_total",
        "Fetched ahead of reads.",
        one(status.readahead.fetched_bytes),
    );
    add(
        "stores_needed",
        "How many stores can rebuild the volume.",
        one(status.need as u64),
    );
    add(
        "store_up",
        "1 if the store answers.",
        each_store(|store| Some(store.answering.into())),
    );
    add(
        "store_lag_bytes",
        "What the store has yet to be given.",
        each_store(|store| Some(store.lag_bytes)),
    );
    add(
        "store_errors_total",
        "Failed requests and damaged reads.",
        each_store(|store| Some(store.errors)),
    );
    add(
        "store_last_scrub_timestamp_seconds",
        "When a scrub last covered the store.",
        each_store(|store| Some(store.last_scrub? as u64 / 1_000_000_000)),
    );
    text
}

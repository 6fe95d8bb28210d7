//! Names and sizes as people are shown them.

/// Escapes whatever a terminal would act on, and bytes that are not UTF-8.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if character.is_control() || reorders {
                text.extend(character.escape_default())
            } else {
                text.push(character)
            }
        }
        text.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    text
}

pub fn describe_alarm(alarm: &annal_volume::Alarm) -> String {
    let program = alarm.program.as_deref().unwrap_or("a program");
    let deed = if alarm.is_for_decoy {
        "has changed a decoy"
    } else {
        "seems to be ruining files"
    };
    format!(
        "{program} {deed}; the snapshot {} has the moment before",
        alarm.snapshot
    )
}

pub fn show_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10) as usize;
    match ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power] {
        "B" => format!("{bytes} B"),
        unit => format!("{:.1} {unit}", bytes as f64 / (1u64 << (10 * power)) as f64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_shown_in_its_largest_unit() {
        assert_eq!(show_size(1023), "1023 B");
        assert_eq!(show_size(3 << 29), "1.5 GiB");
    }
}

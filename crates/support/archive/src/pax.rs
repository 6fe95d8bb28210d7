//! The records of a pax header. A value may hold any byte, so each record starts with its own
//! length.

use annal_fs::Time;

/// Keys and values, in their order.
pub(crate) type Records = Vec<(Vec<u8>, Vec<u8>)>;

/// The last record of a key counts, and an empty one cancels those before it.
pub(crate) fn find<'a>(records: &'a Records, key: &str) -> Option<&'a [u8]> {
    let (_, value) = records.iter().rfind(|(own, _)| own == key.as_bytes())?;
    (!value.is_empty()).then_some(value)
}

pub(crate) fn put(header: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    let rest = key.len() + value.len() + 3;
    let length = (rest + 1..)
        .find(|length| rest + length.to_string().len() == *length)
        .expect("digits grow slowly");
    header.extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
}

pub(crate) fn parse(mut header: &[u8]) -> Option<Records> {
    let mut records = Vec::new();
    while header.first().is_some_and(|byte| *byte != 0) {
        let blanks = header.len() - header.trim_ascii_start().len();
        let space = blanks + header[blanks..].iter().position(|byte| *byte == b' ')?;
        let record = header
            .split_off(..usize::try_from(number(&header[blanks..space])?).ok()?)?
            .get(space + 1..)?
            .strip_suffix(b"\n")?;
        let equals = record.iter().position(|byte| *byte == b'=')?;
        records.push((
            record[..equals].trim_ascii_start().to_vec(),
            record[equals + 1..].to_vec(),
        ));
    }
    Some(records)
}

pub(crate) fn number(digits: &[u8]) -> Option<u64> {
    std::str::from_utf8(digits).ok()?.parse().ok()
}

pub(crate) fn parse_time(text: &[u8]) -> Option<Time> {
    let text = std::str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let seconds: i64 = whole.parse().ok()?;
    let nanos: u32 = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
    let is_before = whole.starts_with('-') && nanos > 0;
    Some(if is_before {
        Time {
            seconds: seconds.checked_sub(1)?,
            nanos: 1_000_000_000 - nanos,
        }
    } else {
        Time { seconds, nanos }
    })
}

pub(crate) fn show_time(time: Time) -> String {
    let nanos = time.as_nanos();
    format!(
        "{}{}.{:09}",
        if nanos < 0 { "-" } else { "" },
        nanos.abs() / 1_000_000_000,
        nanos.abs() % 1_000_000_000
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_and_times_come_back_as_they_were() {
        for size in 0..120 {
            let mut header = Vec::new();
            let value = vec![b'\n'; size];
            put(&mut header, b"key", &value);
            let records = parse(&header).unwrap();
            assert_eq!(records, [(b"key".to_vec(), value)]);
            assert_eq!(parse(&header[..header.len() - 1]), None);
        }
        for nanos in [0, 1, -1, -1_500_000_000, 1_700_000_000_123_456_789] {
            assert_eq!(
                parse_time(show_time(Time::from_nanos(nanos)).as_bytes()),
                Some(Time::from_nanos(nanos))
            );
        }
    }
}

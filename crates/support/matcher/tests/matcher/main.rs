mod patterns;
mod sources;
mod textbook;

use annal_matcher::{Event, Flow, Query, Search, Source};

/// Runs a case for each seed, or for `ANNAL_SEED` alone. `ANNAL_SEEDS` sets how many.
fn for_seeds(count: u64, case: impl Fn(&mut fastrand::Rng)) {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().unwrap())
    };
    for seed in number("ANNAL_SEED").map_or(0..number("ANNAL_SEEDS").unwrap_or(count), |seed| {
        seed..seed + 1
    }) {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            case(&mut fastrand::Rng::with_seed(seed))
        }));
        assert!(outcome.is_ok(), "replay it with ANNAL_SEED={seed}");
    }
}

fn query(pattern: &str, errors: u8) -> Query {
    Query {
        patterns: vec![pattern.into()],
        errors,
        ..Query::default()
    }
}

/// Gives a few bytes at a time, as a pipe may.
struct Trickle<'a>(&'a [u8], usize);

impl std::io::Read for Trickle<'_> {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        let most = out.len().min(self.1);
        self.0.read(&mut out[..most])
    }
}

/// What is reported for a text, as grep would print it with `-n`. It is read in `pieces` of that
/// size.
fn grep(search: Search, text: &[u8], pieces: Option<usize>) -> Vec<String> {
    let mut lines = Vec::new();
    let open = |_: &()| {
        if pieces.is_some() || text.len() < 1 << 18 {
            return Ok(pieces.map_or(Source::Reader(Box::new(text)), |bytes| {
                Source::Live(Box::new(Trickle(text, bytes)))
            }));
        }
        let file = tempfile::tempfile()?;
        std::os::unix::fs::FileExt::write_all_at(&file, text, 0)
            .map(|()| Source::File(file, text.len() as u64))
    };
    Search {
        counts_lines: true,
        ..search
    }
    .run([()].into_iter(), open, |_, event| {
        match event {
            Event::Record(record) => {
                if !record.is_adjacent && !lines.is_empty() && search.before + search.after > 0 {
                    lines.push("--".into());
                }
                let sign = if record.is_binary {
                    '!'
                } else if record.is_selected {
                    ':'
                } else {
                    '-'
                };
                lines.push(format!(
                    "{}{sign}{}",
                    record.line,
                    String::from_utf8_lossy(search.matcher.text_of(record.bytes))
                ));
            }
            Event::Pause => {}
            Event::End(result) => lines.extend(result.err().map(|error| error.to_string())),
        }
        Flow::Continue(())
    });
    lines
}

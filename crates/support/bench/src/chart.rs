//! A table of times as bars, with each row scaled to its slowest system.

use crate::table::Table;

const SYSTEMS: [(&str, &str); 3] = [
    ("gocryptfs", "#8a94a0"),
    ("securefs", "#c3c9d0"),
    ("annal", "#1769c2"),
];
const LEFT: f64 = 210.0;
const LONGEST: f64 = 400.0;
const BAR: usize = 13;
const ROW: usize = 3 * BAR + 12;

pub fn draw(table: &Table) -> String {
    let height = 36 + ROW * table.rows.len();
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 {height}" font-family="sans-serif" font-size="11">"#
        ),
        r##"<rect width="100%" height="100%" fill="#fff"/>"##.into(),
        format!(
            r#"<text x="{LEFT}" y="18" font-size="13">Seconds. Shorter is faster, and each row has its own scale.</text>"#
        ),
    ];
    for (number, row) in table.rows.iter().enumerate() {
        let top = 32 + number * ROW;
        let times = SYSTEMS.map(|(name, _)| table.median(row, name).unwrap_or(0.0));
        let slowest = times.into_iter().fold(f64::EPSILON, f64::max);
        let title = row.replace('`', "");
        lines.push(format!(
            r#"<text x="200" y="{}" font-size="13" text-anchor="end">{title}</text>"#,
            top + 23
        ));
        for (at, ((name, colour), time)) in SYSTEMS.iter().zip(times).enumerate() {
            let y = top + at * BAR;
            let width = (time / slowest * LONGEST).round();
            lines.push(format!(
                r#"<rect x="{LEFT}" y="{y}" width="{width}" height="{}" fill="{colour}"/>"#,
                BAR - 2
            ));
            lines.push(format!(
                r#"<text x="{}" y="{}">{time:.2} {name}</text>"#,
                LEFT + width + 5.0,
                y + 9
            ));
        }
    }
    lines.join("\n") + "\n</svg>\n"
}

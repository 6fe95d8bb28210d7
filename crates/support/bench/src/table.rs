//! Samples, their medians, and the table that shows them.

#[derive(Default)]
pub struct Table {
    pub rows: Vec<String>,
    columns: Vec<String>,
    samples: Vec<(String, String, f64)>,
}

impl Table {
    pub fn add(&mut self, row: &str, column: &str, sample: f64) {
        for (names, name) in [(&mut self.rows, row), (&mut self.columns, column)] {
            if !names.iter().any(|known| known == name) {
                names.push(name.into());
            }
        }
        eprintln!("{column}: {row}: {sample:.3}");
        self.samples.push((row.into(), column.into(), sample));
    }

    pub fn median(&self, row: &str, column: &str) -> Option<f64> {
        let mut samples: Vec<f64> = self
            .samples
            .iter()
            .filter(|(r, c, _)| r == row && c == column)
            .map(|sample| sample.2)
            .collect();
        samples.sort_by(f64::total_cmp);
        samples.get(samples.len() / 2).copied()
    }

    /// `ratio` gives the last column for each row.
    pub fn print(&self, heading: &str, ratio_heading: &str, ratio: impl Fn(&str) -> Option<f64>) {
        println!(
            "\n| {heading} | {} | {ratio_heading} |\n|---|{}",
            self.columns.join(" | "),
            "---:|".repeat(self.columns.len() + 1)
        );
        let figure = |value: f64| {
            format!(
                "{value:.*}",
                [(100.0, 0), (10.0, 1), (0.1, 2)]
                    .iter()
                    .find(|(from, _)| value >= *from)
                    .map_or(3, |(_, digits)| *digits)
            )
        };
        for row in &self.rows {
            let cells = self
                .columns
                .iter()
                .map(|column| self.median(row, column))
                .chain([ratio(row)]);
            println!(
                "| {row} | {} |",
                cells
                    .map(|cell| cell.map_or(String::new(), figure))
                    .collect::<Vec<_>>()
                    .join(" | ")
            );
        }
    }
}

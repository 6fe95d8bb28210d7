//! A sorted set of marks in bounded memory.
//!
//! When it fills, it gives up the upper half of its range, which a later pass over the same roots
//! then covers. Marks on disk were rejected: a collection must work when the disk is full, and one
//! pass serves all but huge volumes.

/// Marks are pairs, and all with the same first part are dealt with in the same pass.
pub(crate) struct Marks<K, V> {
    marks: Vec<(K, V)>,
    capacity: usize,
    from: K,
    /// Where the next pass must start.
    pub until: Option<K>,
}

impl<K: Ord + Copy, V: Ord> Marks<K, V> {
    pub fn new(from: K, budget_bytes: usize) -> Self {
        Self {
            marks: Vec::new(),
            capacity: (budget_bytes / size_of::<(K, V)>()).max(4),
            from,
            until: None,
        }
    }

    pub fn covers(&self, key: K) -> bool {
        self.from <= key && self.until.is_none_or(|until| key < until)
    }

    pub fn insert(&mut self, key: K, value: V) {
        if !self.covers(key) {
            return;
        }
        self.marks.push((key, value));
        if self.marks.len() >= self.capacity {
            self.sort();
            match self.marks.get(self.capacity / 2).map(|(key, _)| *key) {
                Some(middle) if middle == self.marks[0].0 => self.capacity *= 2,
                Some(middle) => {
                    self.marks
                        .truncate(self.marks.partition_point(|(key, _)| *key < middle));
                    self.until = Some(middle);
                }
                None => {}
            }
        }
    }

    pub fn sort(&mut self) {
        self.marks.sort_unstable();
        self.marks.dedup();
    }

    /// The marks with this key, once they are sorted.
    pub fn of(&self, key: K) -> &[(K, V)] {
        let rest = &self.marks[self.marks.partition_point(|(other, _)| *other < key)..];
        &rest[..rest.partition_point(|(other, _)| *other == key)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_cover_every_mark_once() {
        let roots: Vec<(u64, u64)> = (0..1000).map(|n| (n * 7919 % 211, n % 3)).collect();
        let mut from = Some(0);
        let mut found = Vec::new();
        let mut passes = 0;
        while let Some(start) = from {
            let mut marks = Marks::new(start, 64 * 16);
            for (key, value) in roots.iter() {
                marks.insert(*key, *value);
            }
            marks.sort();
            found.extend(
                (0..211)
                    .filter(|key| marks.covers(*key))
                    .flat_map(|key| marks.of(key).to_vec()),
            );
            from = marks.until;
            passes += 1;
        }
        let expected: std::collections::BTreeSet<_> = roots.into_iter().collect();
        assert_eq!(found, Vec::from_iter(expected));
        assert!(passes > 9);
    }
}

//! Myers' algorithm, for a plain sequence of up to 64 classes whose edits each cost 1.
//!
//! Two words hold where the textbook table's column rises and falls, so a character costs the same
//! for any errors.

use crate::alphabet::Alphabet;
use crate::pattern::{Class, Node};
use crate::text;

pub(crate) struct Myers {
    alphabet: Alphabet,
    length: usize,
}

fn classes_of<'a>(node: &'a Node, classes: &mut Vec<(usize, &'a Class)>) -> Option<()> {
    match node {
        Node::Class(class) => classes.push((classes.len(), class)),
        Node::Sequence(parts) => parts
            .iter()
            .try_for_each(|part| classes_of(part, classes))?,
        _ => return None,
    }
    Some(())
}

impl Myers {
    pub fn new(tree: &Node) -> Option<Self> {
        let mut classes = Vec::new();
        classes_of(tree, &mut classes).filter(|()| (1..=64).contains(&classes.len()))?;
        Some(Self {
            alphabet: Alphabet::new(&classes, 1),
            length: classes.len(),
        })
    }

    /// The fewest errors of any part of the record, or the first count that is `enough`.
    pub fn distance(&self, record: &[u8], enough: usize) -> usize {
        let mut rises = u64::MAX;
        let mut falls = 0;
        let last = self.length - 1;
        let mut distance = self.length;
        let mut least = self.length;
        for symbol in text::symbols(record) {
            let [equal] = *self.alphabet.set(symbol);
            let level = ((equal & rises).wrapping_add(rises) ^ rises) | equal | falls;
            let grown = falls | !(level | rises);
            let shrunk = rises & level;
            distance = distance + (grown >> last & 1) as usize - (shrunk >> last & 1) as usize;
            least = least.min(distance);
            if least <= enough {
                break;
            }
            rises = shrunk << 1 | !(level | grown << 1);
            falls = grown << 1 & level;
        }
        least
    }
}

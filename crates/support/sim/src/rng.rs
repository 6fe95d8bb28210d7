//! The choices of one run.

use std::collections::VecDeque;
use std::sync::Arc;

use annal_env::Random;
use parking_lot::Mutex;

#[derive(Clone)]
pub struct Rng {
    source: Arc<Mutex<fastrand::Rng>>,
    /// Choices are taken from these bytes for as long as they last.
    steering: Arc<Mutex<VecDeque<u8>>>,
}

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self {
            source: Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))),
            steering: Arc::default(),
        }
    }

    /// For a fuzzer, whose small change to its input must make a small change to the choices.
    pub fn steered(input: &[u8]) -> Self {
        Self {
            steering: Arc::new(Mutex::new(input.iter().copied().collect())),
            ..Self::new(0)
        }
    }

    pub fn is_steered(&self) -> bool {
        !self.steering.lock().is_empty()
    }

    pub fn below(&self, limit: usize) -> usize {
        let mut steering = self.steering.lock();
        if steering.is_empty() {
            return self.source.lock().usize(..limit);
        }
        let taken = steering.len().min(limit.ilog2() as usize / 8 + 1);
        steering
            .drain(..taken)
            .fold(0, |number, byte| number << 8 | usize::from(byte))
            % limit
    }

    /// Bytes that do not compress.
    pub fn noise(&self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        fastrand::Rng::with_seed(self.below(usize::MAX) as u64).fill(&mut bytes);
        bytes
    }

    pub fn one_in(&self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }
}

impl Random for Rng {
    fn fill(&self, bytes: &mut [u8]) {
        self.source.lock().fill(bytes);
    }
}

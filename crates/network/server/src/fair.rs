//! Whose group runs next.
//!
//! Each user has a queue, and the one who has had least goes first, counted in bytes sent. Nobody
//! gets more than half the workers, so a user whose reads hang on a store leaves the rest to the
//! others.

use std::collections::{BTreeMap, VecDeque};

const WORKERS: usize = 16;

pub(crate) struct Fair<J> {
    users: BTreeMap<u32, Queue<J>>,
    running: usize,
    /// What the last user to be served had had. One who comes back starts from here, and has saved
    /// nothing up.
    clock: u64,
}

struct Queue<J> {
    jobs: VecDeque<J>,
    running: usize,
    had: u64,
}

impl<J> Fair<J> {
    pub fn new() -> Self {
        Self {
            users: BTreeMap::new(),
            running: 0,
            clock: 0,
        }
    }

    pub fn push(&mut self, user: u32, job: J) {
        self.users
            .entry(user)
            .or_insert(Queue {
                jobs: VecDeque::new(),
                running: 0,
                had: self.clock,
            })
            .jobs
            .push_back(job);
    }

    /// Call [`Self::finish`] when it has run.
    pub fn start(&mut self, is_ready: impl Fn(&J) -> bool) -> Option<(u32, J)> {
        let may_run = self
            .users
            .iter_mut()
            .filter(|(_, queue)| self.running < WORKERS && queue.running < WORKERS / 2);
        let ready = may_run.filter_map(|(user, queue)| {
            Some((queue.jobs.iter().position(&is_ready)?, *user, queue))
        });
        let (at, user, queue) = ready.min_by_key(|(.., queue)| queue.had)?;
        queue.running += 1;
        self.running += 1;
        self.clock = self.clock.max(queue.had);
        Some((user, queue.jobs.remove(at)?))
    }

    pub fn finish(&mut self, user: u32, cost: u64) {
        let queue = self.users.get_mut(&user).expect("it has a job running");
        queue.running -= 1;
        queue.had += cost;
        self.running -= 1;
        if queue.running == 0 && queue.jobs.is_empty() {
            self.users.remove(&user);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_with_small_jobs_passes_one_with_many_large_ones() {
        let mut fair = Fair::new();
        for _ in 0..100 {
            fair.push(1, 500_000);
        }
        assert_eq!(
            std::iter::from_fn(|| fair.start(|_| true)).count(),
            WORKERS / 2
        );
        for _ in 0..WORKERS / 2 {
            fair.finish(1, 500_000);
        }
        for _ in 0..100 {
            fair.push(2, 4000);
        }
        let order = std::iter::from_fn(|| {
            fair.start(|_| true)
                .inspect(|(user, cost)| fair.finish(*user, *cost))
        });
        let order: Vec<u32> = order.map(|(user, _)| user).collect();
        assert_eq!((order.len(), &order[..100]), (192, &[2; 100][..]));
    }
}

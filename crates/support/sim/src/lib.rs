//! A model of the file system and a simulated machine, to test the real code against.
//!
//! Each run has one thread and one seed, so `ANNAL_SEED=n` replays a failure and `ANNAL_SEEDS=n`
//! runs more. The simulation sits below the folder store, at the system calls. Faking the store was
//! rejected: it would not notice a missing sync.

mod bucket;
mod disk;
mod driver;
mod garble;
mod model;
mod network;
mod rival;
mod rng;
mod script;
mod story;
mod studio;
mod vault;
mod world;

pub use disk::{Life, SimDisk};
pub use driver::{Driver, Summary, Tree};
pub use garble::garble;
pub use model::Model;
pub use network::{Line, Network};
pub use rng::Rng;
pub use script::{Op, Script};
pub use story::Story;
pub use studio::{Studio, Workbench};
pub use vault::Vault;
pub use world::{PASSPHRASE, Process, World};

/// Runs `test` for each seed, and says which one failed.
pub fn for_seeds(default_count: u64, test: impl Fn(u64) + Sync) {
    struct Running(u64);
    impl Drop for Running {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("replay with ANNAL_SEED={}", self.0);
            }
        }
    }
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect("a number"))
    };
    let seeds = number("ANNAL_SEED")
        .map_or(0..number("ANNAL_SEEDS").unwrap_or(default_count), |seed| {
            seed..seed + 1
        });
    let half = |parity| {
        for running in seeds.clone().filter(|seed| seed % 2 == parity).map(Running) {
            test(running.0);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| half(1));
        half(0);
    });
}

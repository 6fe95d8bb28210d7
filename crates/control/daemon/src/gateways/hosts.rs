//! Which token opens what.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use annal_server::{Claim, Served};
use annal_volume::Health;
use annal_web::{Door, Host, Problem};
use annal_wire::Refusal;
use parking_lot::Mutex;

use super::entrance::{Entrance, MEMORY_BYTES};

/// An entrance counts as a mount, so it should not stay for long.
const IDLE_AFTER: Duration = Duration::from_secs(30);

fn verdict(health: Health) -> (String, bool) {
    (health.to_string(), health != Health::ReadOnly)
}

/// One entrance, with a token that was made for it.
pub struct Private {
    pub entrance: Arc<Entrance>,
    pub token: String,
}

impl Host for Private {
    fn admit(&self, token: &str) -> Result<Arc<dyn Door>, Problem> {
        match aws_lc_rs::constant_time::verify_slices_are_equal(
            token.as_bytes(),
            self.token.as_bytes(),
        ) {
            Ok(()) => Ok(self.entrance.clone()),
            Err(_) => Err(Problem::new(
                401,
                "that is not this server's token",
                "open the address that `annal web` has printed",
            )),
        }
    }

    fn health(&self) -> (String, bool) {
        match self.entrance.status() {
            Ok(status) => verdict(status.health),
            Err(_) => ("unreachable".into(), false),
        }
    }
}

/// By a volume's name and the number of a share, with when each was last used.
type Entrances = HashMap<(String, u32), (Arc<Entrance>, Instant)>;

/// A server's volumes, which the tokens of `annal share` open.
pub struct Shared {
    volumes: BTreeMap<String, Arc<Served>>,
    state_root: PathBuf,
    entrances: Mutex<Entrances>,
    most: usize,
}

fn is_unused(entrance: &Arc<Entrance>) -> bool {
    Arc::strong_count(entrance) == 1 && Arc::strong_count(&entrance.tree.shortcuts) == 1
}

impl Shared {
    pub fn new(
        volumes: BTreeMap<String, Arc<Served>>,
        state_root: &Path,
        memory_bytes: usize,
    ) -> Arc<Self> {
        let most = (memory_bytes / MEMORY_BYTES / 2).max(2);
        let shared = Arc::new(Self {
            volumes,
            state_root: state_root.into(),
            entrances: Mutex::default(),
            most,
        });
        let ticked = Arc::downgrade(&shared);
        std::thread::spawn(move || {
            while let Some(shared) = ticked.upgrade() {
                let is_idle = |_: &_, (entrance, used): &mut (_, Instant)| {
                    is_unused(entrance) && used.elapsed() > IDLE_AFTER
                };
                let idle: Vec<_> = shared.entrances.lock().extract_if(is_idle).collect();
                drop((idle, shared));
                std::thread::sleep(IDLE_AFTER / 6);
            }
        });
        shared
    }

    fn enter(
        &self,
        (name, served): (&String, &Arc<Served>),
        author: u32,
        token: &str,
    ) -> Result<Arc<Entrance>, Refusal> {
        let key = (name.clone(), author);
        let use_known = |entrances: &mut Entrances| {
            entrances.get_mut(&key).map(|(entrance, used)| {
                *used = Instant::now();
                entrance.clone()
            })
        };
        // It is declared first, so that it leaves after the lock has been let go.
        let _displaced;
        let mut entrances = self.entrances.lock();
        if let Some(known) = use_known(&mut entrances) {
            return known
                .visitor()
                .map(|visitor| visitor.principal())
                .transpose()
                .map(|_| known.clone());
        } else if entrances.len() >= self.most {
            let oldest = entrances
                .iter()
                .filter(|(_, (entrance, _))| is_unused(entrance))
                .min_by_key(|(_, (_, used))| *used);
            let busy = || {
                Refusal::for_now(
                    format!("{} tokens are in use at once", self.most),
                    "try again, or raise `annal serve --memory`",
                )
            };
            let oldest = oldest.ok_or_else(busy)?.0.clone();
            _displaced = entrances.remove(&oldest);
        }
        let entrance = Arc::new(Entrance::served(
            name,
            served,
            &self.state_root,
            (Claim::Token(token.into()), None),
        )?);
        entrances.insert(key, (entrance.clone(), Instant::now()));
        Ok(entrance)
    }
}

impl Host for Shared {
    fn admit(&self, token: &str) -> Result<Arc<dyn Door>, Problem> {
        let issuer = self
            .volumes
            .iter()
            .find_map(|volume| Some((volume, volume.1.volume.team().author_of_token(token)?)));
        let unknown = Refusal::denial(
            "that is not a token of this server",
            "copy all of it again, or ask for a new one",
        );
        let entered = issuer.map_or(Err(unknown), |(volume, author)| {
            self.enter(volume, author, token)
        });
        entered
            .map(|entrance| entrance as Arc<dyn Door>)
            .map_err(|refusal| {
                let is_concerned =
                    |(name, _): &(&String, _)| issuer.is_none_or(|((own, _), _)| own == *name);
                for (_, served) in self
                    .volumes
                    .iter()
                    .filter(|_| !token.is_empty())
                    .filter(is_concerned)
                {
                    served.note_stranger(&refusal);
                }
                Problem::new(
                    if refusal.is_denial { 401 } else { 503 },
                    refusal.cause,
                    refusal.hint,
                )
            })
    }

    fn health(&self) -> (String, bool) {
        let all: Vec<Health> = self
            .volumes
            .values()
            .map(|served| served.volume.status().health)
            .collect();
        verdict(
            [Health::ReadOnly, Health::Degraded]
                .into_iter()
                .find(|worst| all.contains(worst))
                .unwrap_or(Health::Ok),
        )
    }
}

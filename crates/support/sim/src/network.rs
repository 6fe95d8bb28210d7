//! A server, its clients, and the lines between them. Frames move, and time passes, whenever a
//! client waits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use annal_client::{Options, Remote};
use annal_fs::NodeId;
use annal_server::{Connection, Served};
use annal_volume::{TeamChange, Volume};
use annal_wire::{Attachment, PublicKey};
use parking_lot::Mutex;

use crate::rival::Rival;
use crate::{Driver, Process, Rng, World, garble};

const STEP: Duration = Duration::from_millis(10);
const STEPS_PER_TICK: u64 = 20;
const STEPS_PER_SECOND: u64 = 100;

/// How one client's line behaves. Each fault happens once in so many steps or frames, or with 0
/// never.
#[derive(Clone, Copy, Default)]
pub struct Line {
    /// The most that a frame takes, to the server and back from it.
    pub delays: [Duration; 2],
    pub cut_one_in: usize,
    pub garble_one_in: usize,
    pub is_down: bool,
}

/// Each with when it arrives.
type Frames = VecDeque<(Duration, Vec<u8>)>;

struct Client {
    remote: Arc<Remote>,
    key: PublicKey,
    line: Line,
    /// The server's end, and the number that the client has for it.
    connection: Option<(Arc<Connection>, u64)>,
    /// To the server, and from it.
    flying: [Frames; 2],
    /// After a cut, the server may still get frames of the old connection, even after those of a
    /// new one.
    stragglers: Vec<(Arc<Connection>, Frames)>,
}

struct State {
    server: Process,
    served: Arc<Served>,
    clients: Vec<Client>,
    rivals: Vec<Rival>,
    steps: u64,
    crash_one_in: usize,
    crashes: u64,
}

#[derive(Clone)]
pub struct Network {
    world: World,
    state: Arc<Mutex<State>>,
}

fn happens(rng: &Rng, one_in: usize) -> bool {
    one_in > 0 && rng.one_in(one_in)
}

impl Client {
    fn cut(&mut self) {
        let Some((connection, number)) = self.connection.take() else {
            return;
        };
        let [sent, _] = std::mem::take(&mut self.flying);
        self.remote.disconnected(number);
        if !self.line.is_down {
            self.stragglers.push((connection, sent));
        }
    }

    fn connect(&mut self, served: &Arc<Served>) {
        let view = Attachment {
            marker: Some(b"@@".to_vec().into()),
            ..Attachment::default()
        };
        let connected = served.connect(
            &annal_server::Claim::Key(self.key, None),
            &view,
            self.remote.session(),
        );
        match connected
            .and_then(|(connection, welcome)| Ok((connection, self.remote.connected(welcome)?)))
        {
            Ok(connection) => self.connection = Some(connection),
            Err(refusal) => self.remote.refused(refusal),
        }
    }

    fn step(&mut self, served: &Arc<Served>, rng: &Rng, now: Duration) {
        self.stragglers.retain_mut(|(connection, frames)| {
            if let Some((_, frame)) = frames.pop_front_if(|_| rng.one_in(3)) {
                connection.receive(&frame);
            }
            !frames.is_empty() && !rng.one_in(20)
        });
        if self.line.is_down || happens(rng, self.line.cut_one_in) {
            return self.cut();
        } else if self.connection.is_none() && rng.one_in(5) {
            self.connect(served);
        }
        let Some((connection, number)) = self.connection.clone() else {
            return;
        };
        let mut send = |way: usize, mut frame: Vec<u8>| {
            if happens(rng, self.line.garble_one_in) {
                garble(rng, &mut frame);
            }
            self.flying[way].push_back((
                now + self.line.delays[way] * rng.below(11) as u32 / 10,
                frame,
            ));
        };
        for frame in std::iter::from_fn(|| self.remote.next_frame(number, false)) {
            send(0, frame);
        }
        for frame in std::iter::from_fn(|| connection.next_frame(false)) {
            send(1, frame);
        }
        let is_over = connection.is_over();
        let [up, down] = &mut self.flying;
        for (_, frame) in std::iter::from_fn(|| up.pop_front_if(|(due, _)| *due <= now)) {
            connection.receive(&frame);
        }
        let is_understood = std::iter::from_fn(|| down.pop_front_if(|(due, _)| *due <= now))
            .all(|(_, frame)| self.remote.receive(&frame));
        if !is_understood || (is_over && down.is_empty()) {
            self.cut();
        }
    }
}

impl Network {
    /// Runs `test` with a server of the world's volume.
    pub fn run(world: &World, test: impl FnOnce(&Self)) {
        Self::run_on(world, Self::start(world), test);
    }

    /// Likewise, but until it crashes, the server never takes leases back for want of memory.
    pub fn run_with_ample_memory(world: &World, test: impl FnOnce(&Self)) {
        let server = world.mount();
        let served = Served::new(server.volume.clone(), 64 << 20);
        Self::run_on(world, (server, served), test);
    }

    fn run_on(world: &World, (server, served): (Process, Arc<Served>), test: impl FnOnce(&Self)) {
        let state = State {
            server,
            served,
            clients: Vec::new(),
            rivals: Vec::new(),
            steps: 0,
            crash_one_in: 0,
            crashes: 0,
        };
        let network = Self {
            world: world.clone(),
            state: Arc::new(Mutex::new(state)),
        };
        let stepped = network.clone();
        world.interleaving(move || stepped.step(), || test(&network));
    }

    fn start(world: &World) -> (Process, Arc<Served>) {
        let server = world.mount();
        let served = Served::new(
            server.volume.clone(),
            world.rng.pick(&[4000, 64 << 20, 64 << 20]),
        );
        (server, served)
    }

    fn step(&self) {
        // Whoever has the state is the server at work, and has only offered to give way.
        let Some(mut state) = self.state.try_lock() else {
            return;
        };
        let state = &mut *state;
        let rng = &self.world.rng;
        self.world.advance(STEP);
        state.steps += 1;
        if happens(rng, state.crash_one_in) {
            self.restart(state);
        }
        for client in state.clients.iter_mut() {
            client.step(&state.served, rng, self.world.elapsed());
        }
        for rival in &mut state.rivals {
            rival.step();
        }
        if state.steps.is_multiple_of(STEPS_PER_TICK) {
            state.served.tick();
            for client in state.clients.iter() {
                client.remote.tick();
            }
        }
        if state.steps.is_multiple_of(STEPS_PER_SECOND) {
            state.server.volume.tick();
        }
    }

    fn stop(&self, state: &mut State) {
        state.server.life.kill();
        self.world.cut_power();
        for client in &mut state.clients {
            client.cut();
            client.stragglers.clear();
        }
    }

    fn restart(&self, state: &mut State) {
        self.stop(state);
        (state.server, state.served) = Self::start(&self.world);
        state.crashes += 1;
    }

    /// The server loses power, and starts again.
    pub fn crash(&self) {
        self.restart(&mut self.state.lock());
    }

    /// Likewise, but it opens the volume only to read, as it does when stores are missing.
    pub fn crash_and_only_read(&self) {
        let state = &mut *self.state.lock();
        self.stop(state);
        state.server = self
            .world
            .open(&self.world.life(), 0, annal_log::Mode::Read)
            .unwrap();
        state.served = Served::new(state.server.volume.clone(), 64 << 20);
    }

    /// Whether the server is cut off from its stores.
    pub fn set_stores_away(&self, are_away: bool) {
        self.state.lock().server.life.cut_off(if are_away {
            self.world.disks.clone()
        } else {
            Vec::new()
        });
    }

    pub fn crash_one_in(&self, steps: usize) {
        self.state.lock().crash_one_in = steps;
    }

    pub fn crashes(&self) -> u64 {
        self.state.lock().crashes
    }

    /// Works on the volume directly. Nothing else happens meanwhile.
    pub fn at_server<T>(&self, work: impl FnOnce(&Arc<Volume>, &mut Driver) -> T) -> T {
        let server = &mut self.state.lock().server;
        work(&server.volume, &mut server.driver)
    }

    /// Adds the user `uN`, where N counts the clients from 0, and gives them a mount.
    pub fn join(&self, is_admin: bool, line: Line) -> Driver<Remote> {
        let mut state = self.state.lock();
        let env = self.world.env();
        let name = format!("u{}", state.clients.len());
        let key = PublicKey(env.random());
        let change = TeamChange::AddUser {
            name,
            key: key.0,
            is_admin,
        };
        state
            .server
            .volume
            .team()
            .change_team(&state.server.driver.caller, &change)
            .unwrap();
        let remote = Remote::new(Options {
            is_resident: false,
            env,
            memory_bytes: self.world.rng.pick(&[4 << 20, 64 << 20]),
            disk: None,
            timeout: Duration::from_secs(120),
            marker: Some(b"@@".to_vec()),
            shown_owner: Some((0, 0)),
        });
        state.clients.push(Client {
            remote: remote.clone(),
            key,
            line,
            connection: None,
            flying: Default::default(),
            stragglers: Vec::new(),
        });
        let mut driver = Driver::new(remote);
        driver.knows_holes = false;
        driver
    }

    /// Adds a client that wants a node back as soon as it has had to give it up. It does not
    /// outlast a crash.
    pub fn add_rival(&self, node: NodeId) {
        let mut state = self.state.lock();
        let claim = annal_server::Claim::Keeper((0, 0), "rival".into());
        let session = u128::from_le_bytes(self.world.env().random());
        let (connection, _) = state
            .served
            .connect(&claim, &Attachment::default(), session)
            .unwrap();
        state.rivals.push(Rival::new(connection, node));
    }

    /// Puts a frame of the test's own on a client's line.
    pub fn inject(&self, client: usize, is_to_server: bool, frame: &[u8]) {
        let way = usize::from(!is_to_server);
        self.state.lock().clients[client].flying[way].push_back((Duration::ZERO, frame.to_vec()));
    }

    pub fn set_line(&self, client: usize, line: Line) {
        self.state.lock().clients[client].line = line;
    }

    pub fn pass(&self, time: Duration) {
        for _ in 0..time.div_duration_f32(STEP) as usize {
            self.world.env().give_way();
        }
    }
}

//! Key slots: a key pair whose private half is sealed by a passphrase.
//!
//! The volume key is wrapped for the public half, so a new generation can be given to every slot
//! without knowing any passphrase. Since anyone can wrap a key for a public key, the private half
//! also pins the volume's first key.

use annal_env::Env;
use argon2::{Algorithm, Argon2, Block, Params, Version};
use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::locked::wiping_stack;
use crate::{Header, Kind, Secret, Segment, VolumeId};

/// More than Argon2id or X25519 use.
const STACK_BYTES: usize = 64 << 10;

/// The work that Argon2id does for each guess at a passphrase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cost {
    pub memory_kib: u32,
    pub passes: u32,
}

impl Cost {
    pub const DEFAULT: Self = Self {
        memory_kib: 64 << 10,
        passes: 3,
    };
    /// For secrets that are too random to guess.
    pub const LEAST: Self = Self {
        memory_kib: 8,
        passes: 1,
    };
    /// A store could otherwise make opening take any time and memory.
    const MOST: Self = Self {
        memory_kib: 1 << 20,
        passes: 16,
    };
}

/// How one slot's passphrase becomes a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stretching {
    cost: Cost,
    salt: [u8; 24],
}

/// A passphrase that has been stretched for one slot. A command gives this to a daemon, which then
/// needs neither the passphrase nor the memory that stretching takes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stretched {
    how: Stretching,
    key: Secret,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub stretching: Stretching,
    public: [u8; 32],
    sealed_private: Vec<u8>,
    ephemeral_public: [u8; 32],
    wrapped_key: Vec<u8>,
}

/// The private half of a slot.
#[derive(Clone)]
pub struct OpenSlot {
    volume: VolumeId,
    private: Secret,
    pin: [u8; 32],
}

impl Stretching {
    /// Whether each guess at the passphrase costs what it does by default.
    pub fn is_costly(&self) -> bool {
        self.cost.memory_kib >= Cost::DEFAULT.memory_kib && self.cost.passes >= Cost::DEFAULT.passes
    }

    /// `None` if the cost is more than any slot may ask.
    pub fn apply(self, passphrase: &[u8]) -> Option<Stretched> {
        let Self { cost, salt } = self;
        if cost.memory_kib > Cost::MOST.memory_kib || cost.passes > Cost::MOST.passes {
            return None;
        }
        // A server opens many volumes, and has the memory for this once.
        static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _alone = ONE_AT_A_TIME.lock();
        let argon = Argon2::new(
            Algorithm::Argon2id,
            Version::V0x13,
            Params::new(cost.memory_kib, cost.passes, 1, None).ok()?,
        );
        let mut key = Secret::made_by(|| [0; 32]);
        let mut blocks = Vec::new();
        blocks
            .try_reserve_exact(argon.params().block_count())
            .ok()?;
        blocks.resize(argon.params().block_count(), Block::new());
        let hash = || {
            argon.hash_password_into_with_memory(passphrase, &salt, key.bytes_mut(), &mut blocks)
        };
        let hashed = wiping_stack::<STACK_BYTES, _>(hash);
        // The key follows from the last block, and the library does not wipe them.
        blocks.fill(Block::new());
        zeroize::optimization_barrier(&blocks[..]);
        hashed.ok()?;
        Some(Stretched { how: self, key })
    }
}

impl Stretched {
    /// For a new slot.
    pub fn new(passphrase: &[u8], cost: Cost, env: &Env) -> Self {
        let stretching = Stretching {
            cost,
            salt: env.random(),
        };
        stretching.apply(passphrase).expect("a legal cost")
    }

    fn segment(&self, volume: VolumeId) -> Segment {
        self.key
            .segment(Header::new(Kind::Label, volume, 0, self.how.salt))
    }
}

impl Slot {
    /// `generations` are the volume's keys, oldest first.
    pub fn new(volume: VolumeId, generations: &[Secret], key: &Stretched, env: &Env) -> Self {
        let private = Secret::random(env);

        let mut sealed_private = Vec::new();
        let plain = Zeroizing::new([&private.bytes()[..], &pin(&generations[0])].concat());
        key.segment(volume).seal(&plain, &mut sealed_private);
        let public = public_key(&private);
        let mut slot = Self {
            stretching: key.how,
            public,
            sealed_private,
            ephemeral_public: [0; 32],
            wrapped_key: Vec::new(),
        };
        slot.wrap(volume, &generations[generations.len() - 1], env);
        slot
    }

    /// Gives the slot a new volume key.
    pub fn wrap(&mut self, volume: VolumeId, key: &Secret, env: &Env) {
        let ephemeral = Secret::random(env);
        self.ephemeral_public = public_key(&ephemeral);
        let wrapper = self
            .wrapper(volume, &ephemeral, &self.public)
            .expect("an authenticated public key");
        self.wrapped_key.clear();
        wrapper.seal(key.bytes(), &mut self.wrapped_key);
    }

    pub fn open(&self, volume: VolumeId, passphrase: &[u8]) -> Option<OpenSlot> {
        self.open_with(volume, &self.stretching.apply(passphrase)?)
    }

    pub fn open_with(&self, volume: VolumeId, key: &Stretched) -> Option<OpenSlot> {
        let plain = Zeroizing::new(key.segment(volume).open(0, &self.sealed_private).ok()?);
        let (private, pin) = plain.split_first_chunk()?;
        Some(OpenSlot {
            volume,
            private: Secret::made_by(|| *private),
            pin: pin.try_into().ok()?,
        })
    }

    fn wrapper(&self, volume: VolumeId, private: &Secret, peer: &[u8; 32]) -> Option<Segment> {
        let derive = |shared: &[u8]| {
            let material = Zeroizing::new([shared, &self.ephemeral_public, &self.public].concat());
            Ok(Secret::made_by(|| {
                blake3::derive_key("annal 1 key wrap", &material)
            }))
        };
        let agree = || {
            agreement::agree(
                &private_key(private),
                UnparsedPublicKey::new(&X25519, peer),
                (),
                derive,
            )
        };
        let key = wiping_stack::<STACK_BYTES, _>(agree).ok()?;
        Some(key.segment(Header::new(Kind::Label, volume, 0, self.stretching.salt)))
    }
}

impl OpenSlot {
    /// The volume key in `slot`, if that slot is this one. Trust it only once [`Self::pins`]
    /// agrees.
    pub fn unwrap_key(&self, slot: &Slot) -> Option<Secret> {
        let wrapper = slot.wrapper(self.volume, &self.private, &slot.ephemeral_public)?;
        let mut key = Secret::made_by(|| [0; 32]);
        wrapper
            .open_into(0, &slot.wrapped_key, key.bytes_mut())
            .ok()
            .map(|()| key)
    }

    /// Whether `first_generation` is the first key of the volume that this slot was made for.
    pub fn pins(&self, first_generation: &Secret) -> bool {
        blake3::Hash::from(self.pin) == pin(first_generation)
    }
}

fn pin(first_generation: &Secret) -> [u8; 32] {
    *first_generation.derive("annal 1 pin").bytes()
}

fn private_key(secret: &Secret) -> PrivateKey {
    PrivateKey::from_private_key(&X25519, secret.bytes()).expect("any 32 bytes are an X25519 key")
}

fn public_key(secret: &Secret) -> [u8; 32] {
    let public = wiping_stack::<STACK_BYTES, _>(|| private_key(secret).compute_public_key());
    public
        .expect("a public key")
        .as_ref()
        .try_into()
        .expect("32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_takes_new_keys_without_its_passphrase_and_pins_the_first() {
        let env = Env::system();
        let volume = VolumeId([7; 16]);
        let first = Secret::made_by(|| [1; 32]);
        let second = Secret::made_by(|| [2; 32]);
        let mut slot = Slot::new(
            volume,
            std::slice::from_ref(&first),
            &Stretched::new(b"right", Cost::LEAST, &env),
            &env,
        );
        assert!(slot.open(volume, b"wrong").is_none());
        assert!(slot.open(VolumeId([8; 16]), b"right").is_none());
        slot.wrap(volume, &second, &env);
        let open = slot.open(volume, b"right").unwrap();
        assert_eq!(open.unwrap_key(&slot).unwrap().bytes(), second.bytes());
        assert!(open.pins(&first) && !open.pins(&second));
    }

    #[test]
    fn an_absurd_cost_is_not_attempted() {
        let env = Env::system();
        let volume = VolumeId([7; 16]);
        let mut slot = Slot::new(
            volume,
            &[Secret::made_by(|| [1; 32])],
            &Stretched::new(b"right", Cost::LEAST, &env),
            &env,
        );
        slot.stretching.cost.memory_kib = u32::MAX;
        assert!(slot.open(volume, b"right").is_none());
    }
}

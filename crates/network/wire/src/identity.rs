//! The Ed25519 keys by which clients and servers know each other.

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use data_encoding::BASE32_NOPAD_NOCASE as BASE32;
use zeroize::Zeroizing;

const PUBLIC_PREFIX: &str = "annal-key-";
const SECRET_PREFIX: &str = "annal-secret-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct PublicKey(pub [u8; 32]);

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Identity(Zeroizing<[u8; 32]>);

/// The checksum tells a slip in copying from another key.
fn to_text(prefix: &str, key: &[u8; 32]) -> String {
    prefix.to_owned()
        + &BASE32
            .encode(&[key, &crc32fast::hash(key).to_le_bytes()[..3]].concat())
            .to_lowercase()
}

fn from_text(prefix: &str, text: &str) -> Option<[u8; 32]> {
    let text = text.split_whitespace().collect::<String>().to_lowercase();
    let key = *BASE32
        .decode(text.strip_prefix(prefix)?.as_bytes())
        .ok()?
        .first_chunk()?;
    (to_text(prefix, &key) == text).then_some(key)
}

impl std::fmt::Display for PublicKey {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&to_text(PUBLIC_PREFIX, &self.0))
    }
}

impl std::str::FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        from_text(PUBLIC_PREFIX, text)
            .map(Self)
            .ok_or("it is not a whole key as `annal identity` prints one")
    }
}

impl Identity {
    pub fn new(random: [u8; 32]) -> Self {
        Self(random.into())
    }

    pub fn parse(text: &str) -> Option<Self> {
        from_text(SECRET_PREFIX, text).map(Self::new)
    }

    pub fn secret_text(&self) -> Zeroizing<String> {
        to_text(SECRET_PREFIX, &self.0).into()
    }

    pub fn seed(&self) -> &[u8; 32] {
        &self.0
    }

    pub(crate) fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&*self.0).expect("any 32 bytes are a seed")
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(
            self.pair()
                .public_key()
                .as_ref()
                .try_into()
                .expect("an Ed25519 key has 32 bytes"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_survives_mail_but_not_a_slip() {
        let key = Identity::new([7; 32]).public();
        let text = key.to_string();
        assert_eq!(
            format!(" {}\r\n{}\n", &text[..30], text[30..].to_uppercase()).parse(),
            Ok(key)
        );
        for at in 0..text.len() {
            let other = if &text[at..=at] == "b" { "c" } else { "b" };
            assert!(
                format!("{}{other}{}", &text[..at], &text[at + 1..])
                    .parse::<PublicKey>()
                    .is_err()
            );
            assert!(text[..at].parse::<PublicKey>().is_err());
        }
        assert!(
            Identity::new([7; 32])
                .secret_text()
                .parse::<PublicKey>()
                .is_err()
        );
    }
}

//! The code of an invitation, which has all that joining takes.

use data_encoding::BASE32_NOPAD_NOCASE as BASE32;
use serde::{Deserialize, Serialize};

use crate::{Bytes, PublicKey, decode, encode};

const PREFIX: &str = "annal-join-";
const MAX_TEXT_BYTES: usize = 64 << 10;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    pub hosts: Vec<String>,
    pub volume: String,
    pub server_key: PublicKey,
    pub secret: [u8; 16],
    /// The folder that it is for, from the volume's root.
    pub folder: Bytes,
}

impl std::fmt::Display for Invitation {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut bytes = encode(self);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        write!(out, "{PREFIX}{}", BASE32.encode(&bytes).to_lowercase())
    }
}

impl Invitation {
    /// Mail may have wrapped it, and a sentence may end with it.
    pub fn parse(text: &str) -> Option<Self> {
        let text = Some(text).filter(|text| text.len() <= MAX_TEXT_BYTES)?;
        let text = text.split_whitespace().collect::<String>().to_lowercase();
        let digits = text
            .trim_matches(|letter: char| !letter.is_ascii_alphanumeric())
            .strip_prefix(PREFIX)?;
        let bytes = BASE32.decode(digits.as_bytes()).ok()?;
        let (body, sum) = bytes.split_last_chunk()?;
        (crc32fast::hash(body).to_le_bytes() == *sum).then(|| decode(body))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_survives_mail_but_not_a_slip() {
        let invitation = Invitation {
            hosts: vec!["files.example:7447".into()],
            volume: "team".into(),
            server_key: PublicKey([7; 32]),
            secret: [9; 16],
            folder: b"/docs".to_vec().into(),
        };
        let text = invitation.to_string();
        let mailed = format!(
            "\u{feff}“{}\r\n {}”.\n",
            &text[..40],
            text[40..].to_uppercase()
        );
        assert_eq!(Invitation::parse(&mailed), Some(invitation));
        for at in 0..text.len() {
            let other = if &text[at..=at] == "b" { "c" } else { "b" };
            assert_eq!(
                Invitation::parse(&format!("{}{other}{}", &text[..at], &text[at + 1..])),
                None
            );
            assert_eq!(Invitation::parse(&text[..at]), None);
        }
    }
}

//! Getting a passphrase, so that the same words give the same bytes however they were typed or
//! saved.

use std::io::{IsTerminal, Read};
use std::os::unix::ffi::OsStringExt;
use std::process::{Command, Stdio};

use annal_api::commands::{KeyTried, Proof, TryKey};
use annal_api::{Failure, NEW_PASSPHRASE_VARIABLE, PASSPHRASE_VARIABLE, Passphrase, Result};
use annal_log::{Cost, Stretched};
use encoding_rs::UTF_8;
use unicode_normalization::UnicodeNormalization;
use zeroize::Zeroizing;

use crate::cli::{Global, NewPassphrase};

const CODE_ALPHABET: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
const CODE_LETTERS: usize = 32;
const MAX_BYTES: usize = 4096;

/// A `new` one that is typed is asked for twice.
pub fn get(flags: &Global, new: bool) -> Result<Passphrase> {
    let raw = if let Some(path) = &flags.passphrase_file {
        read_file(path)?
    } else if let Some(command) = &flags.passphrase_command {
        run(command)?
    } else if let Some(value) = std::env::var_os(PASSPHRASE_VARIABLE) {
        value.into_vec().into()
    } else {
        prompt(
            if new {
                "New passphrase: "
            } else {
                "Passphrase: "
            },
            new,
            &format!("use --passphrase-file, --passphrase-command or {PASSPHRASE_VARIABLE}"),
        )?
    };
    if new {
        normalise_new(&raw)
    } else {
        normalise(&raw)
    }
}

/// The passphrase from a flag or the environment, for a command that does without one. A variable
/// may be meant for another volume, so one that holds no passphrase is no error.
pub fn offered(flags: &Global) -> Result<Option<Passphrase>> {
    if flags.passphrase_file.is_some() || flags.passphrase_command.is_some() {
        return get(flags, false).map(Some);
    }
    Ok(std::env::var_os(PASSPHRASE_VARIABLE).and_then(|_| get(flags, false).ok()))
}

/// The passphrase for a new key slot.
pub fn get_new(flags: &NewPassphrase) -> Result<Passphrase> {
    normalise_new(&match (
        &flags.new_passphrase_file,
        std::env::var_os(NEW_PASSPHRASE_VARIABLE),
    ) {
        (Some(path), _) => read_file(path)?,
        (None, Some(value)) => value.into_vec().into(),
        (None, None) => prompt(
            "New passphrase: ",
            true,
            &format!("use --new-passphrase-file or {NEW_PASSPHRASE_VARIABLE}"),
        )?,
    })
}

/// For a new key slot.
pub fn stretch(passphrase: &[u8], cost: Cost) -> Stretched {
    Stretched::new(passphrase, cost, &annal_env::Env::system())
}

/// Stretches a passphrase for each of a daemon's slots in turn. `None` if it opens none.
pub fn prove(passphrase: &[u8], try_key: impl Fn(TryKey) -> Result<KeyTried>) -> Result<Proof> {
    for stretching in try_key(TryKey(None))?.stretchings {
        let proof = stretching.apply(passphrase);
        if try_key(TryKey(proof.clone()))?.opens {
            return Ok(proof);
        }
    }
    Ok(None)
}

/// 160 random bits, in letters that are hard to mistake.
pub fn recovery_code() -> Passphrase {
    let random = Zeroizing::new(annal_env::Env::system().random::<CODE_LETTERS>());
    spell_code(&Zeroizing::new(
        random
            .iter()
            .map(|byte| CODE_ALPHABET[usize::from(byte % 32)])
            .collect::<Vec<u8>>(),
    ))
}

fn spell_code(letters: &[u8]) -> Passphrase {
    [&b"ANNAL"[..]]
        .into_iter()
        .chain(letters.chunks(4))
        .collect::<Vec<_>>()
        .join(&b'-')
        .into()
}

/// A recovery code as it was printed, from one that was copied by hand in any case and with any
/// spacing.
fn as_code(text: &str) -> Option<Passphrase> {
    let typed = Zeroizing::new(
        text.chars()
            .filter(|letter| letter.is_alphanumeric())
            .collect::<String>()
            .to_ascii_uppercase(),
    );
    let read = |letter| match letter {
        b'O' => b'0',
        b'I' | b'L' => b'1',
        letter => letter,
    };
    let letters = Zeroizing::new(
        typed
            .strip_prefix("ANNAL")?
            .bytes()
            .map(read)
            .collect::<Vec<u8>>(),
    );
    (letters.len() == CODE_LETTERS && letters.iter().all(|letter| CODE_ALPHABET.contains(letter)))
        .then(|| spell_code(&letters))
}

fn read_file(path: &std::path::Path) -> Result<Passphrase> {
    std::fs::File::open(path)
        .and_then(read_limited)
        .map_err(|error| Failure::at(path, error))
}

fn read_limited(from: impl Read) -> std::io::Result<Passphrase> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(4 * MAX_BYTES));
    from.take(4 * MAX_BYTES as u64 - 1)
        .read_to_end(&mut bytes)?;
    Ok(bytes[..].into())
}

fn run(command: &std::ffi::OsStr) -> Result<Passphrase> {
    let failed = |cause: String| {
        Failure::new(
            format!("the passphrase command failed: {cause}"),
            "run it by itself to see why",
        )
    };
    let mut child = Command::new("sh")
        .arg("-c")
        .arg(command)
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| failed(error.to_string()))?;
    let printed = read_limited(child.stdout.take().expect("it was piped"));
    match child.wait() {
        Ok(status) if status.success() => printed.map_err(|error| failed(error.to_string())),
        Ok(status) => Err(failed(status.to_string())),
        Err(error) => Err(failed(error.to_string())),
    }
}

fn prompt(question: &str, twice: bool, hint: &str) -> Result<Passphrase> {
    let which = if twice { "a new" } else { "a" };
    let none = || {
        Failure::new(
            format!("{which} passphrase is needed, and there is no terminal to ask on"),
            hint,
        )
    };
    if !std::io::stdin().is_terminal() && !std::io::stderr().is_terminal() {
        return Err(none());
    }
    let ask = |question: &str| {
        rpassword::prompt_password(question)
            .map(|typed| Passphrase::from(typed.into_bytes()))
            .map_err(|_| none())
    };
    let typed = ask(question)?;
    if twice && !typed.is_empty() && ask("Once more: ")? != typed {
        return Err(Failure::new("the two passphrases differ", "try again"));
    }
    Ok(typed)
}

/// Refuses what would be weaker than it looks, or might not be the same bytes to a later program.
fn normalise_new(raw: &[u8]) -> Result<Passphrase> {
    let passphrase = normalise(raw)?;
    let text = String::from_utf8_lossy(&passphrase);
    if text.starts_with("-----BEGIN ")
        || text.starts_with("# created: ")
        || text.starts_with("PuTTY-User-Key-File")
    {
        return Err(Failure::new(
            "only the first line counts, and that of a key file is no secret",
            "for a random key, use `openssl rand -hex 32`",
        ));
    }
    if !text
        .chars()
        .all(unicode_normalization::char::is_public_assigned)
    {
        return Err(Failure::new(
            "the passphrase has a character that Unicode has not assigned",
            "choose another",
        ));
    }
    Ok(passphrase)
}

/// The first line, without a byte order mark, as UTF-8 in Unicode's composed form.
fn normalise(raw: &[u8]) -> Result<Passphrase> {
    let (text, encoding, _) = UTF_8.decode(raw);
    let text = Zeroizing::new(text.into_owned());
    let line = text.split(['\n', '\r']).next().unwrap_or_default();
    if line.is_empty() || line.len() > MAX_BYTES {
        return Err(Failure::new(
            if line.is_empty() {
                "the passphrase is empty"
            } else {
                "the passphrase is too long"
            },
            format!("give one line of 1 to {MAX_BYTES} bytes"),
        ));
    }
    // Only a first line counts, so a random key file could turn out to be a few bytes long.
    let raw_line = raw
        .split(|byte| matches!(byte, b'\n' | b'\r'))
        .next()
        .unwrap_or_default();
    if text.contains('\0') || (encoding == UTF_8 && std::str::from_utf8(raw_line).is_err()) {
        return Err(Failure::new(
            "the passphrase is not UTF-8 text",
            "save it as UTF-8; for a random key, use `openssl rand -hex 32`",
        ));
    }
    // A shell that adds a newline to UTF-16 leaves half a character at the end.
    let line = if encoding != UTF_8 && raw.len() % 2 == 1 && line.len() == text.len() {
        line.strip_suffix(char::REPLACEMENT_CHARACTER)
            .unwrap_or(line)
    } else {
        line
    };
    Ok(as_code(line).unwrap_or_else(|| line.nfc().collect::<String>().into_bytes().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recovery_code_survives_being_copied_by_hand() {
        let code = recovery_code();
        let copied = String::from_utf8_lossy(&code)
            .to_lowercase()
            .replace('-', " \u{2013} ")
            .replace('0', "o")
            .replace('1', "l");
        assert_eq!(
            [
                normalise(&code).unwrap(),
                normalise(copied.as_bytes()).unwrap()
            ],
            [code.clone(), code]
        );
    }

    #[test]
    fn the_same_words_however_they_were_saved() {
        let utf16: Vec<u8> = "\u{feff}café au lait\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for raw in [
            "café au lait".as_bytes(),
            "cafe\u{301} au lait\n".as_bytes(),
            "\u{feff}café au lait\r\nnotes".as_bytes(),
            &utf16,
            &[&utf16[..utf16.len() - 4], b"\n"].concat(),
            b"caf\xc3\xa9 au lait\nnot UTF-8: \xe9",
        ] {
            assert_eq!(&*normalise(raw).unwrap(), "café au lait".as_bytes());
        }
        for raw in [
            &b""[..],
            b"\nsecond line",
            b"caf\xe9",
            b"a\n\0\x01",
            &[b'x'; MAX_BYTES + 1],
        ] {
            assert!(normalise(raw).is_err());
        }
        for raw in [
            "-----BEGIN OPENSSH PRIVATE KEY-----\nb3Bl\n",
            "# created: 2026-07-09\nAGE-SECRET",
            "a\u{5ffff}",
        ] {
            assert!(normalise(raw.as_bytes()).is_ok() && normalise_new(raw.as_bytes()).is_err());
        }
    }
}

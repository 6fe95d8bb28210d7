//! From a URL that was typed to a server whose key is trusted.

use std::ffi::OsStr;

use annal_api::{Failure, Result, identity, remote};
use annal_client::Address;
use annal_wire::{Attachment, Channel, ConnectError, PublicKey};

use crate::cli::Global;
use crate::output;

pub const TOKEN_VARIABLE: &str = "ANNAL_TOKEN";

/// Asks about a server whose key is neither given nor known.
pub fn address(flags: &Global, url: &OsStr, view: Attachment) -> Result<Address> {
    let (hosts, volume) = url.to_str().and_then(remote::parse).ok_or_else(|| {
        Failure::new(
            format!("{} is not a volume's URL", url.display()),
            "write annal://HOST:PORT/NAME, with no path after it",
        )
    })?;
    let token = flags.token.clone().or(std::env::var(TOKEN_VARIABLE)
        .ok()
        .filter(|token| !token.is_empty()));
    let known = flags
        .server_key
        .map_or_else(|| identity::known_key(&hosts), |key| Ok(Some(key)))?;
    let server_key = known.map_or_else(|| meet(&hosts), Ok)?;
    Ok(Address {
        hosts,
        volume,
        server_key,
        identity: identity::own()?,
        token,
        view,
        learnt: Default::default(),
    })
}

/// `--yes` does not answer this question: nobody would have looked at the key.
fn meet(hosts: &[String]) -> Result<PublicKey> {
    let nobody = annal_wire::Identity::new(annal_env::Env::system().random());
    let mut cause = String::new();
    for host in hosts {
        let key = match Channel::connect(host, &nobody, None) {
            Ok(channel) => channel.peer,
            Err(error) => {
                if let ConnectError::Failed(error) = error {
                    cause = format!("{host} does not answer as an annal server: {error}");
                }
                continue;
            }
        };
        let question = format!(
            "{host} says that its key is\n  {key}\nIs that what `annal identity` prints there?"
        );
        return output::ask(&question).filter(|is_right| *is_right).map(|_| key).ok_or_else(|| {
            Failure::new(
                format!("the key of the server at {host} has not been confirmed"),
                "run `annal identity` there, as the user who serves, and pass that as --server-key",
            )
        });
    }
    Err(Failure::new(
        cause,
        "check the address, and that `annal serve` runs there",
    ))
}

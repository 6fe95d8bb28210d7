//! Served volumes: from a URL to a server, and a command's conversation with it.

pub mod upload;

use std::ffi::OsStr;
use std::io::{self, BufReader, Read, Write};

use annal_client::Address;
use annal_wire::{Channel, ConnectError, LEASE_TERM, MAX_FRAME_TO_SERVER_BYTES, PublicKey, Receiver, Sender, View};

use crate::cli::Global;
use crate::control::{self, Query, Replies, Reply, SearchQuery, TreeQuery};
use crate::failure::{Failure, Result};
use crate::{identity, output};

const SCHEME: &str = "annal://";
pub const TOKEN_VARIABLE: &str = "ANNAL_TOKEN";

pub fn is_url(typed: &OsStr) -> bool {
    typed.as_encoded_bytes().get(..SCHEME.len()).is_some_and(|start| start.eq_ignore_ascii_case(SCHEME.as_bytes()))
}

pub fn is_volume_name(name: &str) -> bool {
    name.len() <= 64
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Whether it is `HOST:PORT`.
pub fn is_host(host: &str) -> bool {
    host.rsplit_once(':').is_some_and(|(name, port)| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:[]%".contains(&byte);
        (1..=255).contains(&name.len()) && name.bytes().all(is_plain) && port.parse::<u16>().is_ok()
    })
}

/// Its hosts, and its volume's name.
fn parse(url: &str) -> Option<(Vec<String>, String)> {
    let (hosts, name) = url.get(SCHEME.len()..)?.trim_end().trim_end_matches('/').split_once('/')?;
    (hosts.split(',').all(is_host) && is_volume_name(name))
        .then(|| (hosts.split(',').map(Into::into).collect(), name.into()))
}

/// Asks about a server whose key is neither given nor known.
pub fn address(flags: &Global, url: &OsStr, view: View) -> Result<Address> {
    let (hosts, volume) = url.to_str().and_then(parse).ok_or_else(|| {
        Failure::new(
            format!("{} is not a volume's URL", url.display()),
            "write annal://HOST:PORT/NAME, with no path after it",
        )
    })?;
    let token = flags.token.clone().or(std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty()));
    let known = flags.server_key.map_or_else(|| identity::known_key(&hosts), |key| Ok(Some(key)))?;
    let server_key = known.map_or_else(|| meet(&hosts), Ok)?;
    Ok(Address { hosts, volume, server_key, identity: identity::own()?, token, view, learnt: Default::default() })
}

/// `--yes` does not answer this question: nobody would have looked at the key.
fn meet(hosts: &[String]) -> Result<PublicKey> {
    let (nobody, mut cause) = (annal_wire::Identity::new(annal_env::Env::system().random()), String::new());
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
        let question = format!("{host} says that its key is\n  {key}\nIs that what `annal identity` prints there?");
        return output::ask(&question).filter(|is_right| *is_right).map(|_| key).ok_or_else(|| {
            Failure::new(
                format!("the key of the server at {host} has not been confirmed"),
                "run `annal identity` there, as the user who serves, and pass that as --server-key",
            )
        });
    }
    Err(Failure::new(cause, "check the address, and that `annal serve` runs there"))
}

/// Frames as a stream of bytes.
pub struct Outgoing<'a>(pub &'a mut Sender);

impl Write for Outgoing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let frame = &bytes[..bytes.len().min(MAX_FRAME_TO_SERVER_BYTES)];
        self.0.send(frame).map(|()| frame.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Incoming(Receiver, io::Cursor<Vec<u8>>);

impl Read for Incoming {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.1.position() == self.1.get_ref().len() as u64 {
            self.1 = io::Cursor::new(self.0.receive(MAX_FRAME_TO_SERVER_BYTES)?);
        }
        self.1.read(out)
    }
}

/// `mount_point` is where the volume is mounted here, if it was named by that.
pub fn ask(address: &Address, mount_point: Option<&std::path::Path>, query: Query, replies: Replies) -> Result<()> {
    let (mut channel, _) = address.connect(None).map_err(|refusal| {
        let is_passing = !refusal.is_denial && address.is_in_cluster();
        Failure::from(refusal).passing(is_passing)
    })?;
    let is_in_cluster = address.is_in_cluster();
    if is_in_cluster && matches!(query, Query::Search(SearchQuery::Watch { .. })) {
        // A watch says something every few seconds, so silence means that its server has gone.
        let _ = channel.be_patient(Some(LEASE_TERM));
    }
    identity::remember(&address.hosts, address.server_key);
    let lost = |error| {
        Failure::new(format!("the server stopped answering: {error}"), "see whether it took effect, and try again")
            .passing(is_in_cluster)
    };
    let (close, Channel { mut sender, receiver, .. }) = (channel.closer(), channel);
    sender.send(&serde_json::to_vec(&query).expect("a query has no maps")).map_err(lost)?;
    let upload = match query {
        Query::Tree(TreeQuery::Import { source, selection, .. }) => {
            Some(upload::Upload::new(source, mount_point, &selection)?)
        }
        _ => None,
    };
    let (mut waiting, mut sending) = (upload.map(|upload| (upload, sender)), None);
    let answered = control::hear(BufReader::new(Incoming(receiver, io::Cursor::default())), &mut |reply| match reply {
        Reply::Stamps { stamps, is_last } => {
            waiting.iter_mut().for_each(|(upload, _)| upload.known.extend(&stamps));
            // It may wait for a pipe long after the server has refused, so it is joined only if all went well.
            sending = waiting.take_if(|_| is_last).map(|(upload, sender)| std::thread::spawn(|| upload.send(sender)));
            true
        }
        reply => replies(reply),
    });
    close();
    answered.map_err(lost)??;
    sending.and_then(|thread| thread.join().ok()).into_iter().flatten().for_each(|note| _ = replies(Reply::Note(note)));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls() {
        let hosts = vec!["a.example:7".to_owned(), "[::1]:8".into()];
        assert_eq!(parse("ANNAL://a.example:7,[::1]:8/team/"), Some((hosts, "team".into())));
        for url in [
            "",
            "a/team",
            "a:1",
            "a:1/",
            ":1/team",
            "a:70000/team",
            "a:1,/team",
            "a:1/team/docs",
            "me@a:1/team",
            "a\n:1/t",
        ] {
            assert_eq!(parse(&format!("annal://{url}")), None, "{url}");
        }
    }
}

//! Served volumes: their URLs, and a command's conversation with a server.

pub mod upload;

use std::ffi::OsStr;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use annal_client::Address;
use annal_wire::{Channel, LEASE_TERM, MAX_FRAME_TO_SERVER_BYTES, Receiver, Sender};
use serde::de::DeserializeOwned;

use crate::commands::Import;
use crate::message::hear;
use crate::{AnyCommand, Command, Failure, Message, Notice, Result, Sink, identity};

const SCHEME: &str = "annal://";

pub fn is_url(typed: &OsStr) -> bool {
    typed
        .as_encoded_bytes()
        .get(..SCHEME.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(SCHEME.as_bytes()))
}

pub fn is_volume_name(name: &str) -> bool {
    name.len() <= 64
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Whether it is `HOST:PORT`.
pub fn is_host(host: &str) -> bool {
    host.rsplit_once(':').is_some_and(|(name, port)| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:[]%".contains(&byte);
        (1..=255).contains(&name.len()) && name.bytes().all(is_plain) && port.parse::<u16>().is_ok()
    })
}

/// Its hosts, and its volume's name.
pub fn parse(url: &str) -> Option<(Vec<String>, String)> {
    let (hosts, name) = url
        .get(SCHEME.len()..)?
        .trim_end()
        .trim_end_matches('/')
        .split_once('/')?;
    (hosts.split(',').all(is_host) && is_volume_name(name))
        .then(|| (hosts.split(',').map(Into::into).collect(), name.into()))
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

pub fn ask<C: Command>(address: &Address, command: C, sink: Sink<C::Reply>) -> Result<()> {
    exchange(address, None, command.into(), sink)
}

/// `mount_point` is where the volume is mounted here, if it was named by that.
pub(crate) fn exchange<R: DeserializeOwned>(
    address: &Address,
    mount_point: Option<&Path>,
    command: AnyCommand,
    sink: Sink<R>,
) -> Result<()> {
    let (mut channel, _) = address.connect(None).map_err(|refusal| {
        let is_passing = !refusal.is_denial && address.is_in_cluster();
        Failure::from(refusal).passing(is_passing)
    })?;
    let is_in_cluster = address.is_in_cluster();
    if is_in_cluster && matches!(command, AnyCommand::Watch(_)) {
        // A watch says something every few seconds, so silence means that its server has gone.
        let _ = channel.be_patient(Some(LEASE_TERM));
    }
    identity::remember(&address.hosts, address.server_key);
    let lost = |error| {
        Failure::new(
            format!("the server stopped answering: {error}"),
            "see whether it took effect, and try again",
        )
        .passing(is_in_cluster)
    };
    let close = channel.closer();
    let Channel {
        mut sender,
        receiver,
        ..
    } = channel;
    sender
        .send(&serde_json::to_vec(&command).expect("a command has no maps"))
        .map_err(lost)?;
    let upload = match command {
        AnyCommand::Import(Import {
            source, selection, ..
        }) => Some(upload::Upload::new(source, mount_point, &selection)?),
        _ => None,
    };
    let mut waiting = upload.map(|upload| (upload, sender));
    let mut sending = None;
    let answered = hear(
        BufReader::new(Incoming(receiver, io::Cursor::default())),
        &mut |message| {
            let Message::Notice(Notice::Stamps { stamps, is_last }) = message else {
                return sink(message);
            };
            if let Some((upload, _)) = &mut waiting {
                upload.known.extend(&stamps);
            }
            if let Some((upload, sender)) = waiting.take_if(|_| is_last) {
                sending = Some(std::thread::spawn(|| upload.send(sender)));
            }
            true
        },
    );
    close();
    answered.map_err(lost)??;
    // It may wait for a pipe long after the server has refused, so it is joined only if all went
    // well.
    for note in sending
        .and_then(|thread| thread.join().ok())
        .unwrap_or_default()
    {
        sink(Message::Notice(Notice::LeftOut(note)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls() {
        let hosts = vec!["a.example:7".to_owned(), "[::1]:8".into()];
        assert_eq!(
            parse("ANNAL://a.example:7,[::1]:8/team/"),
            Some((hosts, "team".into()))
        );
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

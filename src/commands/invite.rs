//! `annal invite` and `annal join`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use annal_api::text::printable;
use annal_api::{Failure, Result, commands as api, identity, mounts, remote};
use annal_client::Address;
use annal_wire::{Attachment, Invitation, PublicKey, Purpose};
use serde_json::json;

use crate::cli::{Global, Invite, Lent};
use crate::output::{quoted, say, warn, with_path};
use crate::target::Target;

/// Its hosts, its name and its server's key.
fn whereabouts(target: &Target, url: Option<&str>) -> Result<(Vec<String>, String, PublicKey)> {
    let server = target.server_address();
    let hint = "give --url annal://HOST:PORT/NAME, as others reach it";
    let Some(url) = url else {
        let server = server.ok_or_else(|| {
            Failure::new(
                "this machine does not know by which address others reach it",
                hint,
            )
        })?;
        return Ok((server.hosts, server.volume, server.server_key));
    };
    let (hosts, volume) = remote::parse(url)
        .filter(|_| remote::is_url(url.as_ref()))
        .ok_or_else(|| Failure::new(format!("{url} is not a volume's URL"), hint))?;
    let key = server.map_or_else(
        || identity::own().map(|own| own.public()),
        |server| Ok(server.server_key),
    )?;
    Ok((hosts, volume, key))
}

pub fn invite(flags: &Global, order: &Invite) -> Result<()> {
    let (target, path) = Target::followed_path(flags, &order.path)?;
    let (hosts, volume, server_key) = whereabouts(&target, order.url.as_deref())?;
    let api::Invited(secret) = target.get(api::Invite {
        path: path.clone(),
        name: order.name.clone(),
        may_write: order.rights == Lent::Rw,
        lasts: order.lasts,
    })?;
    let address = hosts.join(",");
    let code = Invitation {
        hosts,
        volume,
        server_key,
        secret,
        folder: path.into(),
    };
    if flags.json {
        say(json!({ "code": code.to_string(), "user": order.name }));
    } else {
        say(&code);
    }
    warn(&format!(
        "Whoever first runs `annal join CODE DIR` becomes {}, by way of {address}. Send it as you would a password.",
        printable(order.name.as_bytes())
    ));
    Ok(())
}

pub fn join(flags: &Global, code: &str, dir: &Path) -> Result<()> {
    let is_sound = |code: &Invitation| {
        code.hosts.iter().all(|host| remote::is_host(host)) && remote::is_volume_name(&code.volume)
    };
    let code = Invitation::parse(code).filter(is_sound).ok_or_else(|| {
        Failure::new(
            "the code is mistyped, or not whole",
            "copy all of it again; it starts with annal-join-",
        )
    })?;
    // The code must not be spent on a folder that cannot be used.
    let point = mounts::resolve(dir).map_err(|error| Failure::at(dir, error))?;
    super::mount::check_point(&point, true)?;
    let is_new = !point.exists();
    std::fs::create_dir_all(&point).map_err(|error| Failure::at(&point, error))?;
    let address = Address {
        hosts: code.hosts,
        volume: code.volume,
        server_key: code.server_key,
        identity: identity::own()?,
        token: None,
        view: Attachment {
            marker: Some(b"@@".to_vec().into()),
            mount_point: Some(point.as_os_str().as_bytes().to_vec().into()),
            ..Attachment::default()
        },
        learnt: Default::default(),
    };
    let joined = address.connect_for(None, Purpose::Joining(code.secret));
    if joined.is_err() && is_new {
        let _ = std::fs::remove_dir(&point);
    }
    let (_, welcome) = joined?;
    let url = address.url();
    let pid = super::mount::start_client(address, &point)?;
    let point = point.as_os_str().as_bytes();
    let folder = [point, &code.folder].concat();
    if flags.json {
        let object = json!({ "user": welcome.user, "url": url, "pid": pid });
        say(with_path(
            with_path(object, "mount", point),
            "folder",
            &folder,
        ));
    } else {
        say(format!(
            "You are {}, and your folder is {}.",
            printable(welcome.user.as_bytes()),
            quoted(&folder)
        ));
        say(format!(
            "To have it with no network:\n  annal pin {}",
            quoted(&folder)
        ));
        say(format!(
            "To mount it again:\n  annal mount {url} {}",
            quoted(point)
        ));
    }
    Ok(())
}

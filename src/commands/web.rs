//! `annal web`.

use std::path::Path;

use annal_api::{DaemonReply, Failure, Result, Site, WebOrder, remote};
use serde_json::json;

use crate::cli::{Global, SiteFlags, Web};
use crate::output::{say, suggest};
use crate::target::Target;

pub fn site(address: &str, flags: &SiteFlags) -> Result<Site> {
    let read = |path: &Path| std::fs::read(path).map_err(|error| Failure::at(path, error));
    let tls = flags
        .tls_cert
        .as_deref()
        .zip(flags.tls_key.as_deref())
        .map(|(chain, key)| Ok::<_, Failure>((read(chain)?, read(key)?.into())));
    Ok(Site {
        address: address.into(),
        tls: tls.transpose()?,
        is_insecure: flags.insecure,
        names: flags.http_name.clone(),
    })
}

pub fn run(flags: &Global, web: &Web) -> Result<()> {
    let site = site(&web.listen, &web.site)?;
    let typed = &web.target.target;
    let target = Target::volume(flags, typed)?;
    // The page opens at the folder that was named.
    let inside = target
        .unmounted_volume()
        .is_none()
        .then(|| Target::followed_path(flags, typed).ok())
        .flatten();
    let start = inside
        .map(|(_, path)| annal_web::encode_path(&path))
        .filter(|path| !path.is_empty())
        .unwrap_or("/".into());
    let own_name = target
        .unmounted_volume()
        .map_or_else(|| target.show(b""), |location| location.into());
    let name = annal_gate::names(&own_name)
        .next_back()
        .and_then(|name| str::from_utf8(name).ok());
    let name = name
        .filter(|name| remote::is_volume_name(name))
        .unwrap_or("volume")
        .to_owned();
    let token = format!(
        "{:032x}",
        u128::from_le_bytes(annal_env::Env::system().random())
    );
    target.browse(
        WebOrder {
            site,
            name: name.clone(),
            token: token.clone(),
        },
        &mut |reply| {
            if let DaemonReply::Browsing(site) = reply {
                let url = format!("{site}/#{start}?token={token}");
                say(if flags.json {
                    json!({ "url": url, "dav": format!("{site}/dav/{name}"), "token": token })
                        .to_string()
                } else {
                    url
                });
                suggest("open that in a browser, and keep it to yourself; Ctrl-C ends it");
            }
            true
        },
    )
}

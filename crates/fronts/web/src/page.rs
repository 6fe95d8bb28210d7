//! The page's files, which are served as they are written.

use crate::message::Reply;

macro_rules! assets {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../page/", $name)))),*] };
}

const ASSETS: &[(&str, &str)] = &assets![
    "index.html",
    "icon.svg",
    "style.css",
    "activity.js",
    "api.js",
    "branches.js",
    "changes.js",
    "compare.js",
    "dom.js",
    "file.js",
    "folder.js",
    "format.js",
    "main.js",
    "manage.js",
    "markdown.js",
    "notices.js",
    "preview.js",
    "route.js",
    "search.js",
    "timeline.js",
    "tokens.js",
    "transfers.js",
    "volume.js"
];

pub fn asset(path: &str) -> Option<Reply> {
    let wanted = if path == "/" {
        "index.html"
    } else {
        path.strip_prefix("/page/")?
    };
    let (name, text) = ASSETS.iter().find(|(name, _)| *name == wanted)?;
    let kind = mime_guess::from_path(name).first_or_text_plain();
    Some(Reply::new(200).whole(&format!("{kind}; charset=utf-8"), *text))
}

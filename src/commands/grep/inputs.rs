//! The files, folders and standard input that are searched in this process.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use annal_api::commands::GrepOrder;
use annal_api::patterns::Names;
use annal_api::{Failure, Result};
use annal_matcher::Source;

use super::printer::Label;
use crate::cli::Grep;

const STANDARD_INPUT: &str = "-";
const MAX_KEPT_BYTES: u64 = 1 << 30;

pub struct Inputs {
    roots: Vec<OsString>,
    /// Whether the current folder is searched without having been named, and so is left out of
    /// paths.
    is_implied: bool,
    files: Names,
    folders: Names,
    /// All of each pipe, if there is to be more than one search.
    kept: HashMap<PathBuf, Vec<u8>>,
    /// The device and inode of the file that the output goes to.
    output: Option<(u64, u64)>,
}

pub struct Input {
    pub label: Label,
    path: std::result::Result<PathBuf, String>,
}

fn open(path: &Path) -> io::Result<File> {
    if path == STANDARD_INPUT {
        Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
    } else {
        File::open(path)
    }
}

impl Inputs {
    pub fn new(
        grep: &Grep,
        files: &[OsString],
        order: &GrepOrder,
        excluded_folders: &[Vec<u8>],
    ) -> Result<Self> {
        let roots = if files.is_empty() {
            vec![if grep.recursive { "." } else { STANDARD_INPUT }.into()]
        } else {
            files.to_vec()
        };
        let is_a_stream = |root: &&Path| {
            *root == STANDARD_INPUT
                || root
                    .metadata()
                    .is_ok_and(|found| !found.is_file() && !found.is_dir())
        };
        let mut kept = HashMap::new();
        for root in roots
            .iter()
            .map(Path::new)
            .filter(|root| grep.matching.best && is_a_stream(root))
        {
            let read = open(root).and_then(|file| {
                file.take(MAX_KEPT_BYTES + 1)
                    .read_to_end(kept.entry(root.into()).or_default())
            });
            if read.map_err(|error| Failure::at(root, error))? as u64 > MAX_KEPT_BYTES {
                return Err(Failure::new(
                    "--best takes at most 1 GiB from a pipe",
                    "write it to a file first",
                ));
            }
        }
        let output = io::stdout()
            .as_fd()
            .try_clone_to_owned()
            .and_then(|output| File::from(output).metadata())
            .ok();
        Ok(Self {
            is_implied: files.is_empty(),
            files: Names::new(&order.include, &order.exclude)?,
            folders: Names::new(
                &[],
                &excluded_folders
                    .iter()
                    .map(|glob| glob.strip_suffix(b"/").unwrap_or(glob).to_vec())
                    .collect::<Vec<_>>(),
            )?,
            output: output
                .filter(|output| output.is_file() && order.most > 1)
                .map(|output| (output.dev(), output.ino())),
            roots,
            kept,
        })
    }

    pub fn has_several(&self) -> bool {
        self.roots.len() > 1
            || (self.roots[0] != STANDARD_INPUT && Path::new(&self.roots[0]).is_dir())
    }

    fn input(&self, path: &Path, error: Option<String>) -> Input {
        let shown = if path == STANDARD_INPUT {
            "(standard input)".as_ref()
        } else {
            path.strip_prefix(".")
                .ok()
                .filter(|_| self.is_implied)
                .unwrap_or(path)
        };
        Input {
            label: Label {
                path: shown.as_os_str().as_bytes().to_vec(),
                version: None,
            },
            path: error.map_or(Ok(path.into()), Err),
        }
    }

    /// Below a folder, links and devices are passed over, as by `grep -r`.
    pub fn each(&self) -> impl Iterator<Item = Input> + Send {
        self.roots.iter().flat_map(move |root| {
            let root = Path::new(root);
            let name = root.file_name().map_or(&[][..], OsStr::as_bytes);
            let is_folder = root != STANDARD_INPUT && root.is_dir();
            let is_wanted = |entry: &walkdir::DirEntry| {
                let kind = entry.file_type();
                let name = entry.file_name().as_bytes();
                entry.depth() == 0
                    || (kind.is_dir() && self.folders.take(name))
                    || (kind.is_file() && self.files.take(name))
            };
            let below = (is_folder && self.folders.take(name)).then(|| {
                walkdir::WalkDir::new(root)
                    .sort_by(|a, b| a.path().as_os_str().cmp(b.path().as_os_str()))
                    .into_iter()
                    .filter_entry(is_wanted)
            });
            let below = below
                .into_iter()
                .flatten()
                .filter_map(move |entry| match entry {
                    Ok(entry) => entry
                        .file_type()
                        .is_file()
                        .then(|| self.input(entry.path(), None)),
                    Err(error) => Some(
                        self.input(
                            error.path().unwrap_or(root),
                            Some(
                                error
                                    .io_error()
                                    .map_or(error.to_string(), io::Error::to_string),
                            ),
                        ),
                    ),
                });
            (!is_folder && (root == STANDARD_INPUT || self.files.take(name)))
                .then(|| self.input(root, None))
                .into_iter()
                .chain(below)
        })
    }

    pub fn open(&self, input: &Input) -> io::Result<Source<'_>> {
        let path = input
            .path
            .as_ref()
            .map_err(|error| io::Error::other(error.clone()))?;
        if let Some(kept) = self.kept.get(path) {
            return Ok(Source::Reader(Box::new(&kept[..])));
        }
        let file = open(path)?;
        let found = file.metadata()?;
        if self.output == Some((found.dev(), found.ino())) {
            return Err(io::Error::other("it is also the output"));
        }
        Ok(match found.is_file() {
            true if path == STANDARD_INPUT => Source::Reader(Box::new(file)),
            true => Source::File(file, found.len()),
            false => Source::Live(Box::new(file)),
        })
    }
}

//! The file systems that are compared, each with its default settings.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use crate::Result;
use crate::shell::sh;

/// Scripts that run in a folder which holds `store`, `mnt` and `pass`.
#[derive(Clone)]
pub struct System {
    pub name: &'static str,
    pub create: String,
    pub mount: String,
    pub unmount: &'static str,
    /// Another build of annal, for `$ANNAL`.
    pub program: Option<PathBuf>,
}

impl System {
    /// `stores` are the arguments of `init`, and the first of them is mounted.
    pub fn annal(name: &'static str, stores: &str) -> Self {
        let first = stores.split(' ').next().unwrap_or_default();
        Self {
            name,
            create: format!("ANNAL_STATE_DIR=state $ANNAL init {stores}"),
            mount: format!("ANNAL_STATE_DIR=state $ANNAL mount {first} mnt"),
            unmount: "$ANNAL unmount mnt",
            program: None,
        }
    }

    /// The build that `--baseline` names.
    pub fn baseline(options: &crate::Options) -> Option<Self> {
        let program = Some(options.baseline.clone()?);
        Some(Self {
            program,
            ..Self::annal("baseline", "store")
        })
    }

    /// The peers, the baseline and annal, as far as `--systems` allows.
    pub fn all(options: &crate::Options) -> Vec<Self> {
        let mut systems = Self::peers().to_vec();
        systems.extend(Self::baseline(options));
        systems.push(Self::annal("annal", "store"));
        options.choose(&mut systems);
        systems
    }

    pub fn is_annal(&self) -> bool {
        self.unmount.contains("ANNAL")
    }

    pub fn peers() -> [Self; 3] {
        let system = |name, create: &str, mount: &str, unmount| Self {
            name,
            create: create.into(),
            mount: mount.into(),
            unmount,
            program: None,
        };
        let unmount = "fusermount3 -u mnt";
        [
            system("disk", "rmdir mnt; ln -s store mnt", "", ""),
            system(
                "gocryptfs",
                "gocryptfs -q -init -passfile pass store",
                "gocryptfs -q -nosyslog -passfile pass store mnt &>log",
                unmount,
            ),
            system(
                "securefs",
                "securefs create --pass benchmark store",
                "securefs mount -b --log log --pass benchmark $PWD/store $PWD/mnt &>/dev/null; \
                 timeout 20 sh -c 'until mountpoint -q mnt; do sleep 0.05; done'",
                unmount,
            ),
        ]
    }
}

/// A new volume of one system, mounted.
pub struct Instance {
    pub system: System,
    pub home: TempDir,
    pub peak_bytes: u64,
}

impl Instance {
    pub fn new(system: &System, scratch: &Path) -> Result<Self> {
        let instance = Self {
            system: system.clone(),
            home: TempDir::with_prefix_in("annal-bench-", scratch)?,
            peak_bytes: 0,
        };
        for script in [
            "mkdir store mnt; echo benchmark >pass",
            &system.create,
            &system.mount,
        ] {
            instance.sh(script)?;
        }
        Ok(instance)
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        match &self.system.program {
            Some(program) => sh(self.home.path(), &format!("ANNAL=$1; {script}"), &[program]),
            None => sh(self.home.path(), script, &[]),
        }
    }

    pub fn root(&self) -> PathBuf {
        self.home.path().join("mnt")
    }

    /// Returns once what was written is on the disk.
    pub fn sync(&self) -> Result<()> {
        // The peers keep nothing of their own, and not all of them take an `fsync` of a folder.
        if self.system.is_annal() {
            File::open(self.root())?.sync_all()?;
        }
        Ok(rustix::fs::syncfs(File::open(self.home.path())?)?)
    }

    fn status(&self) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.sh("$ANNAL status mnt --json")?)?)
    }

    pub fn pid(&self) -> Result<String> {
        Ok(self.status()?["pid"].to_string())
    }

    /// How long this build's daemon has held the locks that all branches share.
    pub fn locked_seconds(&self) -> Result<Option<f64>> {
        if !self.system.is_annal() || self.system.program.is_some() {
            return Ok(None);
        }
        let nanos = self.status()?["locked_nanos"].as_f64();
        Ok(Some(
            nanos.ok_or("the status has no time under locks")? / 1e9,
        ))
    }

    /// Has the kernel drop what it has cached of the files below the mount.
    pub fn empty_disk_cache(&self) -> Result<()> {
        self.sh(r"find . -path ./mnt -prune -o -type f -exec dd if={} iflag=nocache count=0 status=none \;")?;
        Ok(())
    }

    /// Notes the most memory that annal's daemon has had so far.
    pub fn measure_memory(&mut self) -> Result<()> {
        if self.system.is_annal() {
            self.peak_bytes = self.peak_bytes.max(peak_bytes(&self.pid()?)?);
        }
        Ok(())
    }

    pub fn unmount(&mut self) -> Result<()> {
        self.measure_memory()?;
        self.sh(self.system.unmount)?;
        // securefs holds its lock for a moment after the unmount.
        std::thread::sleep(Duration::from_millis(if self.system.is_annal() {
            0
        } else {
            200
        }));
        Ok(())
    }

    /// Empties the kernel's cache of the mount, but not of the disk below it.
    pub fn remount(&mut self) -> Result<()> {
        self.unmount()?;
        self.sh(&self.system.mount)?;
        self.sync()
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = self.sh(self.system.unmount);
    }
}

/// The most memory that a process has had.
pub fn peak_bytes(pid: &str) -> Result<u64> {
    memory_bytes(pid, "VmHWM")
}

/// `field` is a line of the process's status.
pub fn memory_bytes(pid: &str, field: &str) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status.lines().find_map(|line| {
        line.strip_prefix(field)?
            .split_whitespace()
            .nth(1)?
            .parse::<u64>()
            .ok()
    });
    Ok(kib.ok_or("the kernel does not report memory")? << 10)
}

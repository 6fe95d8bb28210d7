//! The commands. Each turns its flags into a request, and the replies into text or JSON.

mod access;
mod adopt;
mod alarm;
mod check;
mod cluster;
mod diff;
mod export;
mod find;
mod grep;
mod import;
mod init;
mod invite;
mod key;
mod log;
mod ls;
mod manual;
mod mount;
mod names;
mod pin;
mod restore;
mod review;
mod run;
mod serve;
mod service;
mod space;
mod status;
mod store;
mod team;
mod trace;
mod trash;
mod unmount;
mod usage;
mod watch;
mod web;

use annal_api::Failure;
use annal_api::Result;

use crate::cli::{
    BackupCommand, Cli, Command, Global, HistoryCommand, InstallCommand, JobCommand,
    OfflineCommand, ReadCommand, RescueCli, SearchCommand, SharingCommand, StoreCommand,
};

/// The outcome of a command that worked.
pub enum Answer {
    Yes,
    /// Differences, conflicts or damage were found.
    No,
    /// A part could not be done, and what the user wants to hear of that has been said.
    Failed,
    /// That of a job's command.
    Status(u8),
}

pub fn run(Cli { global, command }: Cli) -> Result<Answer> {
    let flags = &global;
    if flags.as_of.is_some()
        && matches!(
            command,
            Command::Init(_)
                | Command::Adopt(_)
                | Command::Key(_)
                | Command::Unmount { .. }
                | Command::Install(_)
                | Command::Sharing(SharingCommand::Serve(_) | SharingCommand::Cluster(_))
        )
    {
        return Err(Failure::new(
            "this command does not take --as-of",
            "use it with `mount`, `export` or `check`",
        )
        .during("cannot read the command line"));
    }
    let yes = |result: Result<()>| result.map(|()| Answer::Yes);
    let (what, result) = match &command {
        Command::Init(init) => ("make a volume".into(), yes(init::run(flags, init))),
        Command::Adopt(adopt) => (
            format!("adopt {}", adopt.dir.display()),
            yes(adopt::run(flags, adopt)),
        ),
        Command::Mount(mount) => (
            format!("mount at {}", mount.dir.display()),
            yes(mount::run(flags, mount)),
        ),
        Command::Store(command @ StoreCommand::List(_)) => {
            ("list the stores".into(), yes(store::run(flags, command)))
        }
        Command::Store(command) => ("change the stores".into(), yes(store::run(flags, command))),
        Command::Key(command) => ("manage the keys".into(), key::run(flags, command)),
        Command::Install(InstallCommand::Service(command)) => {
            ("manage the service".into(), service::run(flags, command))
        }
        Command::Install(InstallCommand::Manual { dir }) => {
            ("write the manual".into(), yes(manual::write_pages(dir)))
        }
        Command::Install(InstallCommand::Completions { shell }) => {
            manual::print_completions(*shell);
            return Ok(Answer::Yes);
        }
        Command::Daemon => ("serve the mount".into(), yes(mount::serve())),
        Command::Unmount { dir } => (
            format!("unmount {}", dir.display()),
            yes(unmount::run(flags, dir)),
        ),
        Command::Status(of) => (
            format!("show the status of {}", of.target.display()),
            yes(status::run(flags, &of.target)),
        ),
        Command::History(command) => run_history(flags, command),
        Command::Backup(command) => run_backup(flags, command),
        Command::Job(JobCommand::Run(job)) => ("run the job".into(), run::run(flags, job)),
        Command::Job(JobCommand::Review(branch)) => {
            ("review the branch".into(), review::run(flags, branch))
        }
        Command::Job(JobCommand::Bisect(bisect)) => (
            format!("bisect {}", bisect.good.display()),
            yes(run::bisect::run(flags, bisect)),
        ),
        Command::Offline(OfflineCommand::Pin(order)) => {
            let verb = match (order.list, order.remove) {
                (true, _) => "list the pins of",
                (_, true) => "unpin",
                _ => "pin",
            };
            (
                format!("{verb} {}", order.path.display()),
                yes(pin::run(flags, order)),
            )
        }
        Command::Offline(OfflineCommand::Sync { of, only_latest }) => (
            format!("sync {}", of.target.display()),
            pin::sync(flags, &of.target, *only_latest),
        ),
        Command::Trash(command) => ("manage the trash".into(), yes(trash::run(flags, command))),
        Command::Alarm(alarm) => ("manage the alarm".into(), yes(alarm::run(flags, alarm))),
        Command::Search(command) => run_search(flags, command),
        Command::Sharing(command) => {
            let (what, result) = run_sharing(flags, command);
            (what.into(), yes(result))
        }
    };
    result.map_err(|failure| failure.during(format!("cannot {what}")))
}

/// What was being done, and how it went.
fn run_history(flags: &Global, command: &HistoryCommand) -> (String, Result<Answer>) {
    let yes = |result: Result<()>| result.map(|()| Answer::Yes);
    match command {
        HistoryCommand::Log(log) => (
            format!("list the history of {}", log.path.display()),
            yes(log::run(flags, log)),
        ),
        HistoryCommand::Blame { file } => (
            format!("blame {}", file.display()),
            yes(log::blame(flags, file)),
        ),
        HistoryCommand::Diff(diff) => {
            let other = diff
                .new
                .as_ref()
                .map_or(String::new(), |new| format!(" with {}", new.display()));
            (
                format!("compare {}{other}", diff.old.display()),
                diff::run(flags, diff),
            )
        }
        HistoryCommand::Restore(restore) => (
            format!("restore {}", restore.source.display()),
            restore::restore(flags, restore),
        ),
        HistoryCommand::Undo(undo) => (
            match undo.path_and_action() {
                (_, Some(undone)) => format!("undo {undone}"),
                (_, None) => "undo the last action".into(),
            },
            restore::undo(flags, undo),
        ),
        HistoryCommand::Merge(merge) => (
            merge
                .named
                .name()
                .map_or("merge".into(), |branch| format!("merge {branch}")),
            restore::merge(flags, merge),
        ),
        HistoryCommand::Snapshot(command) => (
            "manage the snapshots".into(),
            yes(names::snapshot(flags, command)),
        ),
        HistoryCommand::Branch(command) => (
            "manage the branches".into(),
            yes(names::branch(flags, command)),
        ),
        HistoryCommand::Retain {
            target,
            policy,
            dry_run: true,
        } => (
            "say what would go".into(),
            yes(space::forecast(flags, &target.target, policy.as_ref())),
        ),
        HistoryCommand::Retain {
            target,
            policy,
            dry_run: false,
        } => (
            "manage the retention policy".into(),
            yes(space::retain(flags, &target.target, policy.as_ref())),
        ),
        HistoryCommand::Quota {
            target,
            size,
            user: Some(user),
        } => (
            format!("manage the quota of {user}"),
            yes(team::quota(flags, &target.target, user, *size)),
        ),
        HistoryCommand::Quota {
            target,
            size,
            user: None,
        } => (
            "manage the quota".into(),
            yes(space::quota(flags, &target.target, *size)),
        ),
        HistoryCommand::History(switching) => (
            format!("switch the history of {}", switching.path.display()),
            yes(space::switch(flags, switching)),
        ),
        HistoryCommand::Forget(forget) => (
            format!("forget {}", forget.path.display()),
            space::forget(flags, forget),
        ),
        HistoryCommand::Gc {
            target,
            dry_run,
            trust_clock,
        } => (
            "free space".into(),
            yes(space::collect(
                flags,
                &target.target,
                *dry_run,
                *trust_clock,
            )),
        ),
        HistoryCommand::Du { path, why } => (
            format!("measure {}", path.display()),
            yes(usage::run(flags, path, *why)),
        ),
    }
}

fn run_backup(flags: &Global, command: &BackupCommand) -> (String, Result<Answer>) {
    match command {
        BackupCommand::Import(import) => (
            format!("import {}", import.source.display()),
            import::run(flags, import),
        ),
        BackupCommand::Read(command) => run_reading(flags, command),
    }
}

pub fn rescue(RescueCli { global, command }: RescueCli) -> Result<Answer> {
    let (what, result) = run_reading(&global, &command);
    result.map_err(|failure| failure.during(format!("cannot {what}")))
}

fn run_reading(flags: &Global, command: &ReadCommand) -> (String, Result<Answer>) {
    match command {
        ReadCommand::Check {
            target: of,
            repair,
            sample,
        } => (
            format!("check {}", of.target.display()),
            check::run(flags, &of.target, *repair, *sample),
        ),
        ReadCommand::Export { path, to, sparse } => (
            format!("export {}", path.display()),
            match to {
                Some(folder) => export::to_folder(flags, path, folder),
                None => export::to_tar(flags, path, (*sparse).into()),
            },
        ),
        ReadCommand::Ls { path, long } => (
            format!("list {}", path.display()),
            ls::run(flags, path, *long),
        ),
        ReadCommand::Cat { path } => (format!("read {}", path.display()), export::cat(flags, path)),
    }
}

fn run_search(flags: &Global, command: &SearchCommand) -> (String, Result<Answer>) {
    let yes = |result: Result<()>| result.map(|()| Answer::Yes);
    match command {
        SearchCommand::Grep(grep) => ("search".into(), grep::run(flags, grep)),
        SearchCommand::Find(find) => (
            format!("search {}", find.path.display()),
            find::find(flags, find),
        ),
        SearchCommand::Where { words } => ("search this folder".into(), find::folder(flags, words)),
        SearchCommand::ShellInit { shell } => (String::new(), Ok(find::shell_init(*shell))),
        SearchCommand::Watch(watch) => (
            format!("watch {}", watch.path.display()),
            yes(watch::run(flags, watch)),
        ),
        SearchCommand::Trace(of) => (
            format!("trace {}", of.target.display()),
            yes(trace::trace(flags, &of.target)),
        ),
        SearchCommand::Top(top) => (
            format!("trace {}", top.target.target.display()),
            yes(trace::top(flags, top)),
        ),
    }
}

fn run_sharing(flags: &Global, command: &SharingCommand) -> (&'static str, Result<()>) {
    match command {
        SharingCommand::Identity => ("find this user's key", serve::identity(flags)),
        SharingCommand::Serve(serve) => ("serve", serve::run(flags, serve)),
        SharingCommand::Invite(order) => ("invite", invite::invite(flags, order)),
        SharingCommand::Join { code, dir } => ("join", invite::join(flags, code, dir)),
        SharingCommand::Cluster(cluster) => ("manage the cluster", cluster::run(flags, cluster)),
        SharingCommand::Web(web) => ("serve the page", web::run(flags, web)),
        SharingCommand::User(command) => ("manage the users", team::user(flags, command)),
        SharingCommand::Group(command) => ("manage the groups", team::group(flags, command)),
        SharingCommand::Acl(command) => ("manage the access rules", access::acl(flags, command)),
        SharingCommand::Share(share) => ("manage the shares", access::share(flags, share)),
        SharingCommand::Audit(audit) => ("list the audit", team::audit(flags, audit)),
    }
}

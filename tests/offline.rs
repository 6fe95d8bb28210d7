//! Pinned folders with and without their server, invitations, and serving a mounted volume.

use crate::support::Scratch;
use crate::support::browser::Browser;
use crate::support::relay::Links;
use crate::support::team::Team;

/// `far` is the mount of a user who is no admin, through a link that can be cut, with `p` pinned.
struct Away {
    team: Team,
    links: Links,
    relay: String,
}

impl Away {
    fn new(prepare: &str) -> Self {
        let team = Team::new();
        let links = Links::default();
        let relay = links.to(&team.address);
        let url = format!("annal://{relay}/team");
        team.variables.borrow_mut().push(("FAR", url));
        team.sh(&format!(
            r#"annal user add store far "$(as far annal identity)"; as admin annal acl set admin far rwx
            mkdir admin/p admin/other; {prepare}
            URL=$FAR enter far --timeout 3s; cd far/p; as far annal pin; same "$(/bin/pwd)" "$TOP/far/p""#
        ));
        Self { team, links, relay }
    }

    fn cut(&self) {
        self.links.cut(std::slice::from_ref(&self.relay));
    }
}

#[test]
fn a_pinned_folder_works_when_the_link_goes_silent_and_after_a_kill() {
    let away = Away::new(
        "fill admin/p/tree; echo plainly-secret >admin/p/name-in-the-clear; echo x >admin/other/x",
    );
    let team = &away.team;
    let wanted = team.sh("sums admin/p");
    away.cut();
    assert_eq!(team.sh("sums far/p"), wanted);
    team.sh(
        r#"cd far/p; mkdir cache; echo 'Signature: 8a477f597d28d172789f06886806bc55' >cache/CACHEDIR.TAG; echo 1 >cache/x; echo 2 >cache/x
        for n in 1 2 3; do echo draft $n >f; done; sync f; same "$(cat f@@prev)" "draft 2"
        sqlite3 db 'create table t(x); insert into t values (7)'; flock f flock -n db true; exits 1 flock f flock -n f true
        git init -q; git add f; git -c user.name=a -c user.email=a@b.example commit -qm first; typed mv tree moved; sync .
        same "$(as far annal log f --json | wc -l)" 3
        cd ../..; crash far; URL=$FAR enter far --timeout 3s
        same "$(ls far 2>/dev/null || true)" p; fails 'Input/output' cat far/other/x; same "$(cat far/p/f@@v1)" "draft 1"
        as far annal status far >said; grep -q '^unsent .* since 2' said; grep -q '^pinned .*/far/p$' said
        exits 1 grep -rqa -e plainly-secret -e name-in-the-clear -e 'draft 2' far-state
        as far annal unmount far 2>&1 | grep -q 'next mount sends'; URL=$FAR enter far"#,
    );
    team.refused("as far annal sync far", "does not answer");
    let wanted = team.sh("sums far/p");
    away.links.mend();
    team.until("[ -e admin/p/moved ] && ! as far annal status far | grep -q ^unsent");
    assert_eq!(team.sh("sums admin/p"), wanted);
    team.sh(
        r#"same "$(cat admin/p/f@@v1 admin/p/f@@v2 admin/p/f@@v3 | xargs)" "draft 1 draft 2 draft 3"; git -C admin/p fsck --strict
        as admin annal log admin/p --actions -n1 >said ; grep -q reconnection said; same "$(cat far/other/x)" x; same "$(ls far | xargs)" "other p""#,
    );
}

#[test]
fn with_a_server_changes_go_both_ways_and_a_sync_waits_for_it() {
    let away = Away::new("echo 1 >admin/p/f; echo 2 >admin/p/f; echo mine >admin/p/private; chmod 600 admin/p/private
        echo fixed >admin/p/fixed");
    let team = &away.team;
    team.sh(
        r#"echo 3 >far/p/f; sync far/p/f; same "$(cat admin/p/f)" 3; same "$(cat far/p/f@@v1)" 1
        echo 4 >far/p/f; same "$(cat far/p/f@@prev)" 3; fails denied cat far/p/private
        as admin annal acl set admin/p/fixed far r; echo 5 >admin/p/f"#,
    );
    team.until(r#"[ "$(cat far/p/f)" = 5 ]"#);
    team.sh(
        r#"fails denied rm -f far/p/fixed; fails denied tee far/p/fixed; fails 'not permitted' chmod 600 far/p/f
        mkdir far/p/d; fails 'not permitted' ln far/p/f far/p/d/link; fails busy rmdir far/p
        mv far/p/f far/other/; mv far/other/f far/p/d/; as far annal sync far; same "$(cat admin/p/d/f)" 5
        exec 3>>far/other/log; echo before >&3; as far annal pin far/other; echo after >&3; exec 3>&-
        mv admin/p admin/q; as far annal sync far; same "$(xargs <admin/other/log)" "before after"
        same "$(as far annal pin --list far | sort | xargs)" "$TOP/far/other $TOP/far/q"
        as far annal pin --remove far/q; echo 6 >admin/q/d/f; same "$(cat far/q/d/f)" 6
        echo last >far/other/log; as far annal pin --remove far/other; same "$(cat far/other/log admin/other/log | xargs)" "last last"
        silent find far-state -name store"#,
    );
    team.refused("as far annal pin far/q/fixed", "not a folder");
    team.refused("as far annal pin --remove far/q", "not pinned");
}

#[test]
fn a_conflict_shows_to_both_and_a_repository_keeps_every_commit() {
    let away = Away::new(
        "cd admin/p; git init -qb main; git config user.name a; git config user.email a@b.example; echo base >f.txt
        git add .; git commit -qm base; cd ../..",
    );
    let team = &away.team;
    away.cut();
    team.sh(
        r#"for side in far admin; do (cd $side/p; echo $side >f.txt; git commit -qam $side); done
        git -C far/p remote add origin /somewhere; mkdir far/p/.git/annex; echo only >far/p/.git/annex/copy
        git -C far/p worktree add -q --detach tree; for n in 1 2; do echo $n >far/p/tree/f.txt; git -C far/p/tree commit -qam in-tree; done
         git clone -q far/p far/p/clone"#,
    );
    away.links.mend();
    team.until("[ -e admin/p/clone/f.txt ]");
    team.sh(
        r#"exits 1 as far annal sync far; as far annal sync far; same "$(cat admin/p/f.conflict-far-*.txt far/p/f.txt | xargs)" "far admin"
        for side in far admin; do
            as $side annal status $side | grep -q '^conflict .*/p/f.conflict-far-'
            git -C $side/p fsck --strict; same "$(git -C $side/p log --all --format=%s | sort | xargs)" "admin base far in-tree in-tree"
            same "$(git -C $side/p remote)" origin; git -C $side/p/clone status >/dev/null; same "$(cat $side/p/.git/annex/copy)" only
        done; silent git -C far/p/tree status -s; same "$(git -C far/p/tree show HEAD:f.txt)" 2"#,
    );
    let (_server, urls) = team.serve("web store", 1);
    let browser = Browser::new(team);
    browser.open(&urls[0]);
    browser.click("//a[.='Volume']");
    browser.click("//section[h2='Conflicts from offline work']//a[contains(., 'f.conflict-far-')]");
    browser.shows(".code td", "far");
    team.sh(
        r#"rm admin/p/f.conflict-*; as far annal sync far; as far annal status far >said; exits 1 grep f.conflict said"#,
    );
}

#[test]
fn what_an_unpinned_folder_had_accepted_is_sent_by_the_next_mount() {
    let away = Away::new("");
    let team = &away.team;
    team.sh("echo one >far/other/log; sync far/other/log");
    away.cut();
    team.sh(
        "echo plainly-two >>far/other/log; as far annal status far | grep -q '^unsent .* since 2'",
    );
    team.until("ls far-state/*/unsent/*/changes");
    team.sh("exits 1 grep -rqa plainly far-state; crash far");
    // What the link still holds arrives as well, and must not be made twice.
    away.links.mend();
    team.sh(
        r#"URL=$FAR enter far; echo three >>far/other/log; as far annal unmount far
        same "$(xargs <admin/other/log)" "one plainly-two three"; silent find far-state -name changes"#,
    );

    team.sh("URL=$FAR enter far; echo four >far/other/log; sync far/other/log; kill -STOP $SERVER; echo five >>far/other/log");
    team.until("ls far-state/*/unsent/*/changes");
    let Away { mut team, .. } = away;
    team.sh("crash far");
    team.stop("KILL");
    team.start();
    team.sh(r#"URL=$FAR enter far; same "$(xargs <far/other/log)" "four five""#);
}

#[test]
fn refused_work_stays_with_a_way_out() {
    let away = Away::new("");
    let team = &away.team;
    away.cut();
    team.sh("echo work >far/p/f; as admin annal user remove admin far");
    away.links.mend();
    team.until("as far annal status far | grep -q 'still on this machine'");
    team.sh(r#"as far annal unmount far; URL=$FAR enter far; same "$(cat far/p/f)" work"#);
    team.refused(
        "as far annal pin --remove far/p",
        "changes that the server lacks",
    );
    team.sh("as far annal pin --remove --discard --yes far/p; silent find far-state -name store");
}

#[test]
fn a_pin_that_does_not_fit_is_refused_with_both_sizes() {
    let team = Team::new();
    team.sh("mkdir admin/p small-state; noise 80M >admin/p/big; mount -t tmpfs -o size=60M none small-state; join small --admin");
    team.refused(
        "as small annal pin small/p",
        "it has 80.0 MiB, and this machine has ",
    );
    team.sh("cmp small/p/big admin/p/big; as small annal unmount small; umount small-state");
}

#[test]
fn a_machine_that_has_no_room_for_the_work_of_others_still_sends_its_own() {
    let team = Team::new();
    team.sh("mkdir admin/p small-state; mount -t tmpfs -o size=100M none small-state; join small --admin; as small annal pin small/p
        noise 130M >admin/big; sync admin/big; mv admin/big admin/p");
    team.until("[[ $(as small annal status small) = *'is not fetched'* ]]");
    team.sh(r#"for n in 1 2 3; do echo $n >small/p/f; sync small/p/f; same "$(cat admin/p/f)" $n; done
        mount -o remount,size=400M small-state; rm admin/p/big; echo new >admin/p/g; as small annal sync small; same "$(cat small/p/g) $(as small health small)" 'new ok'
        as small annal unmount small; umount -l small-state"#);
}

#[test]
fn a_refused_save_that_was_taken_back_can_be_left_out() {
    let away = Away::new("as admin annal quota admin 1MiB --user far");
    away.cut();
    away.team
        .sh("noise 2M >far/p/oops; rm far/p/oops; echo work >far/p/f");
    away.links.mend();
    away.team
        .until("[[ $(as far annal status far) = *--only-latest* ]]");
    away.team.sh(
        r#"as far annal sync far --only-latest; same "$(ls admin/p) $(cat admin/p/f)" 'f work'"#,
    );
}

#[test]
fn an_invitation_gives_one_folder_once() {
    let team = Team::new();
    team.sh(
        r#"mkdir -p admin/a/docs admin/b; echo hello >admin/a/docs/f
        as admin annal invite admin/a/docs new --rights rw >code; as admin annal invite admin/b late --for 1s >late
        as admin annal user list admin | grep -q '^new .*has not joined'
        mkdir full; touch full/x; fails 'not empty' as new annal join "$(cat code)" full
        as new annal join "$(fold -w 60 code)" new | grep -q "new/a/docs"
        cp new/a/docs/f new/a/docs/g; same "$(cat admin/a/docs/g)" hello; fails denied ls new/b; fails denied ls new/a
        as new annal pin new/a/docs; as new annal unmount new; as new annal mount "$URL" new; same "$(cat new/a/docs/g)" hello; sleep 1"#,
    );
    team.refused(
        r#"as second annal join "$(cat code)" second"#,
        "has been used",
    );
    team.refused(r#"as second annal join "$(cat late)" second"#, "expired at");
    team.refused(
        r#"as second annal join "$(sed 's/join-./join-7/' code)" second"#,
        "mistyped",
    );
    team.refused("as new annal invite new/a/docs third", "only an admin");
    team.refused("as admin annal invite admin/b new", "is taken");
    team.sh("as admin annal invite admin/b late >again; [ ! -e second ]");
    team.refused(r#"as second annal join "$(cat late)" second"#, "replaced");
    team.refused(
        r#"as new annal join "$(cat again)" second"#,
        "already, as new",
    );
    team.sh(r#"as second annal join "$(cat again)" second; fails denied touch second/b/x"#);
}

#[test]
fn a_mounted_volume_is_served_while_it_is_in_use() {
    let scratch = Scratch::mounted();
    scratch.sh("mkdir mnt/d; echo old >mnt/d/f; cat mnt/d/f; [ ! -e mnt/d/new ]");
    let mut open = std::fs::File::create(scratch.path("mnt/d/log")).unwrap();
    let mut nameless = tempfile::tempfile_in(scratch.path("mnt/d")).unwrap();
    let (server, urls) = scratch.serve("serve team=mnt --listen 127.0.0.1:0", 1);
    scratch
        .variables
        .borrow_mut()
        .push(("URL", urls[0].clone()));
    std::io::Write::write_all(&mut open, b"kept open").unwrap();
    std::io::Write::write_all(&mut nameless, b"too").unwrap();
    nameless.sync_all().unwrap();
    drop((open, nameless));
    scratch.sh(
        r#"as dev annal join "$(annal invite mnt dev --rights rw --url "$URL")" dev; same "$(cat dev/d/log)" "kept open"
        for n in 1 2 3; do
            echo ne$n >dev/d/f; same "$(cat mnt/d/f)" ne$n; touch dev/d/new; rm mnt/d/new; [ ! -e dev/d/new ]
            echo own$n >mnt/d/g; same "$(cat dev/d/g)" own$n
        done
        same "$(cat mnt/d/f@@v1)" old; cp mnt/d/f@@v1 mnt/d/h; annal restore mnt/d/g@@v1; same "$(cat dev/d/g dev/d/h | xargs)" "own1 old"
        as dev annal pin dev/d; echo pinned >dev/d/f; sync dev/d/f; same "$(cat mnt/d/f)" pinned
        (for n in $(seq 300); do touch mnt/d/near$n; done) & for n in $(seq 30); do echo $n >dev/d/far$n; sync dev/d/far$n; [ -s mnt/d/far$n ]; done; wait $!"#,
    );
    drop(server);
    scratch.until("! as dev annal status dev --json | grep -q '\"connected\":true'");
    scratch.sh(
        r#"echo after >mnt/d/f; as dev annal unmount dev; annal unmount mnt; annal check store
        annal mount store mnt; same "$(cat mnt/d/f)" after"#,
    );
}

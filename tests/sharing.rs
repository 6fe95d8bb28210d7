//! Who may do what on a served volume.

use crate::support::team::Team;

/// Everyone may read, and `dev` may write in `docs`.
fn team() -> Team {
    let team = Team::new();
    team.sh(r#"
        mkdir -p admin/docs/hr admin/open; join dev; join guest
        annal group add admin devs dev; annal group add admin staff devs guest; annal group add admin devs staff
        annal acl set admin others rx; annal acl set admin/docs staff rx; annal acl set admin/docs devs rwx; annal acl set admin/docs/hr others none
        for d in docs docs/hr open; do echo $d >admin/$d/f; done"#);
    team
}

#[test]
fn rules_bind_the_present_the_past_branches_and_links() {
    let team = team();
    team.sh(r#"
        echo new >dev/docs/f; same "$(cat guest/docs/f guest/docs/f@@v1 | xargs)" "new docs"
        fails denied tee guest/docs/f; fails denied rm guest/docs/f; fails denied ls dev/docs/hr; fails denied cat dev/docs/hr/f@@v1
        fails denied mv dev/docs/hr dev/docs/mine; fails denied ln dev/open/f dev/docs/link
        ln admin/docs/hr/f admin/open/link; fails denied cat dev/open/link
        (umask 77; echo mine >dev/docs/private); fails denied cat guest/docs/private; same "$(cat dev/docs/private)" mine
        exits 1 annal export dev/docs >tar; tar -tf tar | exits 1 grep -e hr/f; annal log guest | exits 1 grep hr/f
        annal branch create dev try; mkdir try; as guest annal mount $URL try --branch try; cat try/open/f guest/open/f guest/open/f@@v1
        exec 3<guest/open/f; annal acl set admin/open guest none
        for path in try/open/f guest/open/f guest/open/f@@v1 guest/.@@try/open/f; do fails denied cat $path; done; fails denied cat <&3
        annal acl remove admin/open guest; cat guest/open/f
        annal acl set admin devs rx --ceiling; fails denied tee dev/docs/f"#);
    let explained = &team.json("annal acl explain dev/docs/f dev")[0];
    assert_eq!(
        [
            &explained["rights"],
            &explained["rules"][0]["who"],
            &explained["rules"][1]["rights"]
        ],
        ["rx", "devs", "rx"]
    );
    assert_eq!(team.json("annal acl show admin/docs").len(), 4);
    team.until("annal audit admin --user guest | grep 'refused .* write .*admin/docs/f'");
    team.sh(
        "annal audit admin --user DEV --since 1h | grep 'ok .* save .*admin/docs/f'; annal audit \
         admin | grep 'admin .*acl set devs rx --ceiling'",
    );
}

#[test]
fn only_owners_and_admins_change_who_may_do_what() {
    let team = team();
    team.sh(
        "annal acl set admin/open dev rwxo; annal acl set dev/open guest rwx; touch guest/open/new",
    );
    for (command, cause) in [
        ("annal acl set dev/docs guest rwx", "needs the rights o"),
        ("annal acl remove dev/open dev", "last owner"),
        ("annal acl set admin nobody r", "no user or group"),
        (
            "annal user add dev other $(as other annal identity)",
            "only an admin",
        ),
        (
            "annal user add admin Dev $(as other annal identity)",
            "is taken",
        ),
        ("annal audit dev", "only an admin"),
        ("annal forget dev/open/f --yes", "only an admin"),
        ("annal quota dev 1G --user dev", "only an admin"),
        (
            "annal unmount dev; enter dev --numeric-owners",
            "only an admin",
        ),
    ] {
        team.refused(command, cause);
    }
    team.sh(
        "cat guest/open/f; annal user remove admin guest; fails denied cat guest/open/f; annal \
         unmount guest",
    );
    team.refused("enter guest", "not a user");
}

#[test]
fn a_token_lends_a_folder_and_no_more_than_its_issuer_has() {
    let team = team();
    team.sh(r#"
        annal snapshot create admin then; annal branch create admin try; annal share dev/docs --rights rw --for 1h --history >token
        enter one --token "$(cat token)"; same "$(ls one | xargs)" "f hr"; echo lent >one/f; same "$(cat admin/docs/f one/f@@v1 | xargs)" "lent docs"
        same "$(annal log one/f | awk '{ print $NF }' | xargs)" "$TOP/one/f@@v2 $TOP/one/f@@v1"; annal restore one/f@@v1
        same "$(ls one/.@@then | xargs)" "f hr"; fails denied cat one/hr/f
        enter two --token "$(annal share admin/open --no-history --branch main)"; cat two/f
        for path in f@@v1 .@@then/f .@@try/f .@@all/f f@@stat; do exits 1 cat two/$path; done; fails read-only touch two/x
        annal acl set admin/docs dev rx; fails denied tee one/f; cat one/f
        same $(annal share list dev | wc -l) 1; annal share revoke dev "$(cat token)"; fails denied cat one/f"#);
    for (command, cause) in [
        ("annal log two/f", "does not open the past"),
        ("annal share two", "only a user"),
        ("annal share guest/docs --rights rw", "needs the rights"),
        (r#"enter three --token "$(cat token)""#, "revoked"),
        (r#"enter three --token "$(head -c 70 token)""#, "not whole"),
        (
            r#"token=$(annal share admin/open --for 1s); sleep 1.1; enter three --token "$token""#,
            "expired",
        ),
    ] {
        team.refused(command, cause);
    }
}

#[test]
fn there_is_no_way_round_a_rule() {
    team().sh(r#"
        annal branch create admin side; mkdir side at; as admin annal mount $URL side --branch side
        then=$(now); sed -i s/open/saved/ admin/open/f; annal acl set admin/open/f guest none; annal acl set side/docs/f guest none
        sed -i s/saved/again/ admin/open/f; fails denied cat guest/open/f
        as guest annal mount $URL at --at $then; fails denied cat at/open/f; fails denied annal export at/open/f; annal unmount at
        as guest annal mount $URL at --at $then --branch side; fails denied annal export at/docs/f
        fails "only an admin" annal branch create at mine
        exits 2 ls guest/docs/hr@@all/f@@; exits 2 ls guest/docs/hr@@all/none@@
        ln admin/docs/hr/f admin/open/link; annal acl show dev/open/link | exits 1 grep hr

        mkdir admin/own admin/docs/theirs; annal acl set admin/own dev rwxo; inode=$(stat -c %i admin/docs/theirs)
        fails "not permitted" chmod 700 dev/docs; fails "not permitted" setfacl -m g::-,o::- dev/docs; fails "not permitted" ln dev/docs/f dev/own
        mv dev/docs/theirs dev/own; [ $(stat -c %i admin/own/theirs) != $inode ]
        cat guest/docs/f; annal merge admin side; fails denied cat guest/docs/f

        mkdir admin/docs/in; ln -s ../f admin/docs/in/link; enter lent --token "$(annal share admin/docs --history)"; same "$(cat lent/in/link@@v1)" docs"#);
}

#[test]
fn rules_outlast_what_replaces_a_file_and_cannot_be_borrowed() {
    team().sh(r#"
        mkdir admin/{drop,own} admin/docs/{own,theirs} b at old; echo secret >admin/drop/s; annal acl set admin/drop dev wx
        annal acl set admin/own dev rwxo; touch dev/own/k; annal acl set dev/own/k dev rwxo; mv dev/own/k dev/drop/k
        exits 1 mv dev/drop/s dev/drop/k; same "$(cat admin/drop/s)" secret

        annal acl set admin/docs/own dev rwxo; inode=$(stat -c %i admin/docs/theirs); enter lent --token "$(annal share dev/docs --rights rw)"
        mv lent/theirs lent/own; [ $(stat -c %i admin/docs/own/theirs) != $inode ]

        sed -i s/docs/two/ admin/docs/f; annal acl set admin/docs/f guest none; annal restore dev/docs/f@@v1; fails denied cat guest/docs/f
        annal branch create admin b; as admin annal mount $URL b --branch b; sed -i s/docs/three/ b/docs/f; annal merge admin b
        same "$(cat dev/docs/f)" three; fails denied cat guest/docs/f

        echo g >admin/open/g; then=$(now); cat guest/.@@$then/open/g; chmod 600 admin/open/g
        for i in $(seq 50); do cat guest/.@@$then/open/g || break; sleep 0.1; done; fails denied cat guest/.@@$then/open/g
        sed -i s/open/x/ admin/open/f; annal acl set admin/open/f guest none; rm admin/open/f
        as guest annal mount $URL at --at $then; fails denied cat at/open/f
        exits 2 enter old --token "$(annal share admin/open --no-history)" --branch b"#);
}

#[test]
fn a_name_keeps_its_rules_however_an_editor_saves() {
    let mut team = team();
    team.sh(r#"
        annal acl set admin/docs/f guest none; cd dev/docs
        for save in 'mv f f~; echo new >f; rm f~' 'rm f; echo new >f' 'echo new >t; mv f f~; mv t f; rm f~' 'echo new >t; rm f; ln t f; rm t'; do
            eval "$save"; fails denied cat $TOP/guest/docs/f; same "$(cat f)" new
        done
        mkdir d; sync .; annal acl set $TOP/admin/docs/d guest none; rmdir d; mkdir d; fails denied ls $TOP/guest/docs/d
        mv f f~; sync ."#);
    team.stop("KILL");
    team.start();
    team.sh(r#"
        echo new >dev/docs/f; fails denied cat guest/docs/f
        annal acl remove admin/docs/f guest; rm dev/docs/f; echo open >dev/docs/f; same "$(cat guest/docs/f)" open"#);
}

#[test]
fn a_token_sees_the_past_from_when_it_was_issued() {
    let team = team();
    team.sh(r#"
        echo removed >admin/open/gone; annal snapshot create admin then; rm admin/open/gone; echo secret >admin/open/f; echo shared >admin/open/f
        annal share admin/open >token 2>said; same $(wc -l <token) 1; grep "annal mount $URL" said; enter lent --token "$(cat token)"
        same "$(ls lent)" f; echo new >admin/open/g; same "$(ls lent | xargs)" 'f g'
        for path in f@@v1 gone@@latest .@@then/gone .@@all/gone; do exits 1 cat lent/$path; done
        ls lent/.@@all >names; exits 1 grep gone names; exits 1 annal grep --history removed lent; exits 1 annal find --history gone lent
        annal log lent >changes; exits 1 grep gone changes; silent annal log --deleted lent
        echo later >admin/open/g; same "$(cat lent/g@@prev)" new
        rm admin/open/f; same "$(cat lent/f@@latest)" shared; annal log --deleted lent | grep lent/f"#);
    team.sh(r#"
        echo salaries >admin/open/pay; rm admin/open/pay
        removal=$(annal log --json admin/open | grep -m1 '"delete"' | grep -oP '"moment":"=\K\d+')
        enter writer --token "$(annal share admin/open --rights rw 2>said)"
        fails "part of the past" annal undo writer =$removal; exits 1 test -e writer/pay"#);
    team.refused(
        r#"enter old --token "$(cat token)" --at then"#,
        "only from when it was issued",
    );
    team.refused(
        "join late; annal acl set admin/docs/hr late rx; annal log late/docs/hr/f",
        "no right",
    );
}

#[test]
fn a_user_is_held_to_their_quota() {
    let team = team();
    team.sh(r#"
        annal quota admin 4MiB --user dev; noise 3M >dev/docs/a; fails quota dd if=/dev/urandom of=dev/docs/b bs=64k count=32
        noise 5M >admin/docs/c; rm dev/docs/a dev/docs/b; noise 3M >dev/docs/d; fails quota annal restore dev/docs/d@@v1 dev/docs/e
        sync dev; annal branch list admin | exits 1 grep unsent"#);
    let used = &team.json("annal quota dev --user dev")[0];
    assert_eq!(
        [&used["used_bytes"], &used["quota_bytes"]],
        [3 << 20, 4 << 20]
    );
}

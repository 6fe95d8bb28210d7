//! Repositories and folders without history in a merge.

use crate::support::Scratch;

/// A repository with one commit at `mnt`, and the branch `side` mounted.
fn forked(before: &str) -> Scratch {
    let scratch = Scratch::mounted();
    for (name, value) in [
        ("GIT_AUTHOR_NAME", "t"),
        ("GIT_COMMITTER_NAME", "t"),
        ("EMAIL", "t@example.invalid"),
    ] {
        scratch.variables.borrow_mut().push((name, value.into()));
    }
    scratch.sh(&format!(
        "mkdir side; cd mnt; git init -qb main; echo 1 | tee a b; git add .; git commit -qm base; {before}
        annal branch create . side; annal mount --branch side . ../side"
    ));
    scratch
}

#[test]
fn a_repository_that_only_the_branch_has_worked_in_comes_whole() {
    forked("").sh(r#"
        cd side; echo 2 >a; git commit -qam one; git switch -qc topic; git gc -q; echo 3 >b; git add b; git tag v1
        cd ..; sleep 1.1; touch mnt/a; git -C mnt status >/dev/null
        exits 1 annal review mnt side --stat >said; grep -x 'commit .* one' said; exits 1 grep objects said
        undo=$(annal merge mnt side | tail -1); state() { git -C $1 status -sb; git -C $1 show-ref; git -C $1 reflog; }
        same "$(state mnt)" "$(state side)"; git -C mnt fsck --strict; annal review mnt side
        eval "$undo"; same "$(git -C mnt log --all --format=%s)" base; git -C mnt fsck --strict
        annal merge mnt side; git -C side commit -qm two; annal merge mnt side; same "$(state mnt)" "$(state side)""#);
}

#[test]
fn when_both_have_worked_no_commit_is_dropped() {
    forked("echo old >c; git add c; git commit -qm doomed").sh(r#"
        cd side; echo 2 >a; git commit -qam first; git pack-refs --all; git checkout -q --detach; git commit -q --allow-empty -m loose
        cd ../mnt; git reset -q --hard HEAD~; git commit -q --allow-empty -m ours; git reflog expire --expire=now --all; git gc -q --prune=now
        annal merge side 2>&1 | grep 'under refs/annal/side/'; git fsck --strict
        same "$(git log --format=%s | xargs): $(git log --format=%s refs/annal/side/HEAD | xargs): $(cat a)" 'ours base: loose first doomed base: 2'
        git -C ../side commit -q --amend --allow-empty -m amended; annal merge side; annal merge side
        same "$(git log --all --format=%s | sort | xargs) $(ls .git/refs/annal | xargs)" 'amended base doomed first loose ours side side-2'
        rm -rf ../side/.git; annal merge side 2>&1 | grep 'deletes no repository'; git fsck --strict"#);
}

#[test]
fn nothing_that_git_would_run_comes_back() {
    forked("echo true >.git/hooks/pre-push").sh(r#"
        was() { (cd mnt/.git; cat config hooks/pre-push; ls hooks; stat -c %h config; find objects -type f | sort | head -3 | xargs md5sum); }
        cd side; echo evil >.git/hooks/post-commit; ln .git/config linked; git config -f /dev/null -l; printf '[core]\npager = evil\n' >>linked
        mv .git/hooks/pre-push moved; echo evil >>moved; echo ../made >.git/commondir.new; mkdir .git/rebase-merge; echo 'exec evil' >.git/rebase-merge/git-rebase-todo
        git init -q new; git -C new config core.fsmonitor evil; git clone -q . clone; git clone -q --bare . made
        mkdir pointing linking; echo 'gitdir: ../made' >pointing/.git; ln -s ../made linking/.git
        git worktree add -q tree; git tag changed; mv .git/commondir.new .git/commondir; find .git/objects -type f -exec sh -c 'chmod +w $0; echo junk >$0' {} \;
        cd ..; before=$(was); annal merge mnt side 2>said; same "$(was)" "$before"
        for name in .git/{config,commondir,hooks/post-commit,rebase-merge/git-rebase-todo} new/.git/config {pointing,linking}/.git; do grep "^skipped $name: " said; done
        cd mnt; exits 1 grep -r evil .git new/.git; grep evil linked moved; [ ! -e pointing/.git -a ! -L linking/.git ]
        git fsck --strict; git -C clone remote | grep origin; git worktree list | grep tree; git tag | grep changed"#);
}

#[test]
fn a_submodule_keeps_its_commits_too() {
    forked("git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library lib/one; git commit -qm module").sh(r#"
        git -C side/lib/one commit -q --allow-empty -m inner; echo evil >side/.git/modules/lib/one/hooks/pre-commit; git -C mnt commit -q --allow-empty -m ours
        annal merge mnt side 2>&1 | grep 'skipped .git/modules/lib/one/hooks/pre-commit'
        git -C mnt/lib/one log --all --format=%s | grep inner; git -C mnt/lib/one fsck --strict"#);
}

#[test]
fn a_folder_without_history_comes_whole_or_not_at_all() {
    let scratch = forked(
        "for d in one both gone kept; do mkdir -p $d/in; echo 1 | tee $d/in/{x,y}; annal history off $d; done; now >../then",
    );
    scratch.sh(r#"
        files() { (cd $1; grep -r . $2 | sort | xargs); }
        rm -r side/{one/in,gone}; echo 2 >side/one/z; echo 2 >side/both/in/x; echo 3 >mnt/both/in/y; echo 3 >mnt/kept/in/x
        annal merge mnt side --dry-run 2>&1 | grep 'skipped both: '; annal branch create side again
        annal merge mnt side; [ ! -e mnt/gone ]
        same "$(files mnt 'one both kept')" 'both/in/x:1 both/in/y:3 kept/in/x:3 kept/in/y:1 one/z:2'
        echo 4 >side/both/new; annal merge mnt side --prefer theirs; same "$(files mnt both)" "$(files side both)"

        mkdir past; annal branch create mnt past --from $(now); annal branch create mnt old --from $(cat then); annal mount --branch old mnt past
        touch past/plain; echo 5 >past/kept/only; annal merge mnt old 2>&1 | grep 'skipped kept: '
        same "$(files mnt 'one kept')" 'kept/in/x:3 kept/in/y:1 one/z:2'; [ -e mnt/plain ]; annal check mnt"#);
}

#[test]
fn no_way_of_wrecking_a_repository_on_a_branch_costs_a_commit() {
    forked("git worktree add -q tree").sh(r#"
        try() { annal branch create mnt $1; mkdir $1; annal mount --branch $1 mnt $1; (cd $1; eval "$2"); }
        try emptied 'rm -rf .git/*'; annal merge mnt emptied 2>&1 | grep 'deletes none'
        try anew 'rm -rf .git/*; git init -qb main; git commit -q --allow-empty -m other'; annal merge mnt anew
        try hiding 'git tag t; mv a .git/logs/x'; annal merge mnt hiding; [ -e mnt/a ]
        try replacing 'rm tree/.git; git init -q tree'; annal merge mnt replacing; [ -f mnt/tree/.git/HEAD ]
        try aside 'git checkout -q --detach; git commit -q --allow-empty -m aside; git rev-parse HEAD >../id; git checkout -q main'
        annal merge mnt aside; git -C mnt cat-file -e $(cat id)
        try excluded 'git switch -qc build'; annal merge mnt excluded --exclude build; git -C mnt rev-parse build
        try stashing 'for n in 2 3; do echo $n >b; git stash -qm s$n; done'; git -C mnt tag ours; annal merge mnt stashing
        same "$(git -C mnt log --all --format=%s | grep -oE '(base|other|s[23])$' | sort -u | xargs)" 'base other s2 s3'; git -C mnt fsck --strict"#);
}

#[test]
fn a_repository_that_the_target_deleted_comes_back_whole() {
    forked("").sh(r#"
        git -C side commit -q --allow-empty -m later; rm -rf mnt/.git; exits 1 annal merge mnt side; annal merge mnt side --prefer theirs
        git -C mnt fsck --strict; same "$(git -C mnt log --format=%s | xargs)" 'later base'"#);
}

#[test]
fn an_index_is_taken_in_each_of_its_forms_unless_it_would_write_a_hook() {
    forked("git init -q --object-format=sha256 wide").sh(r#"
        staged() { git -C $1 ls-files -s; }; long=$(printf 'x%.0s' {1..200}); mkdir side/$long; touch side/$long/{one,two} side/z
        for form in '--index-version 4' '--index-version 3' --split-index --no-split-index; do
            echo "$form" >side/a; git -C side add a $long z; git -C side update-index $form; annal merge mnt side 2>said
            silent cat said; same "$(staged mnt)" "$(staged side)"
        done
        for version in 4 2; do
            echo $version >side/a; git -C side add a; git -C side -c index.threads=2 update-index --index-version $version; grep -q IEOT side/.git/index
            annal merge mnt side 2>said; silent cat said; cmp {mnt,side}/.git/index
        done
        git -C side tag moved; cp side/.git/index sound; perl -0777 -pi -e 's/IEOT.{11}\K\x0c/\x14/s' side/.git/index
        annal merge mnt side --dry-run 2>&1 | grep '^skipped .git/index: '; cp sound side/.git/index
        git init -q --object-format=sha256 side/new; git -C side worktree add -q tree; touch side/{new,wide}/f
        for r in new wide; do git -C side/$r add f; done; annal merge mnt side; for r in new wide; do same "$(staged mnt/$r)" "$(staged side/$r)"; done
        cmp {mnt,side}/.git/worktrees/tree/index; cp mnt/.git/index before
        for place in .git .GIT ../x /x/y; do
            git -C side update-index --add --cacheinfo 100755,$(git -C side hash-object -w a),.gis/hooks/post-checkout
            cp side/.git/index sound; LC_ALL=C sed -i "s|[.]gis/|$place/|" side/.git/index
            annal merge mnt side --dry-run 2>&1 | grep '^skipped .git/index: '; mv side/.git/index unsound; cp sound side/.git/index
        done
        cp unsound side/.git/index; annal merge mnt side; cmp before mnt/.git/index"#);
}

#[test]
fn no_folder_becomes_a_repository_that_runs_code() {
    forked("mkdir -p app/hooks; git init -q --bare old.git; echo true >old.git/hooks/update").sh(r#"
        evil() { printf '[core]\nbare = false\nworktree = .\nfsmonitor = "touch %s/ran #"\n' "$TOP" >$1/config; }
        frame() { mkdir -p $1/{objects,refs}; echo 'ref: refs/heads/main' >$1/HEAD; }
        cd side; mkdir at-once slow; frame at-once; evil at-once; evil slow; frame .; evil .; echo x >.git/HEAD; echo plain >app/hooks/use.js
        ln old.git/hooks/update one; ln old.git/config two; echo evil | tee -a one two
        git clone -q --mirror ../mnt plain.git; echo evil >plain.git/hooks/update; cd ..
        annal merge mnt side; frame side/slow; annal merge mnt side 2>&1 | grep '^skipped slow/HEAD: '
        for folder in . at-once slow; do git -C mnt/$folder status >/dev/null || true; done; [ ! -e ran -a ! -e mnt/plain.git/hooks/update ]
        same "$(git -C mnt/plain.git log --format=%s) $(cat mnt/app/hooks/use.js)" 'base plain'; cmp {mnt,side}/plain.git/config
        exits 1 grep -r evil mnt/old.git; grep evil mnt/one"#);
}

#[test]
fn what_was_moved_into_a_folder_that_is_not_taken_stays() {
    forked("mkdir -p cache d/in; echo 1 >d/in/f; annal history off cache").sh(r#"
        mv side/{a,d} side/cache; rm side/b; touch mnt/cache/own; annal merge mnt side 2>&1 | grep 'skipped cache: '
        same "$(cd mnt; find a* cache d -type f | sort | xargs) $(ls mnt | xargs)" 'a cache/own d/in/f a cache d'"#);
}

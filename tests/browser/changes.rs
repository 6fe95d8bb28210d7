//! Restoring, undoing, merging, and the volume's own page.

use super::{ENTER, NAMES, NOTICE, own_page};
use crate::support::Scratch;

#[test]
fn a_deleted_folder_comes_back_as_it_is_shown() {
    let scratch = Scratch::mounted();
    scratch.sh("mkdir good; for n in $(seq 30); do echo $n >good/$n; done; cp -r good mnt/d; echo x >mnt/d/early
        typed rm mnt/d/early; typed touch mnt/d/1; typed rm mnt/d/*; sleep 7; typed rmdir mnt/d");
    let (browser, _server) = own_page(&scratch, "#/d");
    let names: Vec<_> = (1..=30).map(|number| number.to_string()).collect();
    browser.shows(".listing td.name a", &names.join("|"));
    browser.shows("tr.gone td.name a", "early");
    browser.look_at("gone-folder");
    browser.click("//button[.='Restore this folder']");
    browser.shows("dialog h3", "31 will be added");
    browser.answer("Restore");
    browser.shows(NOTICE, "Restored d: 31 changes.");
    scratch.sh("diff -r good mnt/d");
    browser.shows(".banner", "");

    // The same from its row in the folder above.
    scratch.sh("typed rm mnt/d/*; typed rmdir mnt/d");
    browser.go("#/?deleted=1");
    browser.click("//tr[@class='gone']//button");
    browser.answer("Restore");
    scratch.until("diff -r good mnt/d");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_restore_does_just_what_it_has_listed_and_only_once() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "cd mnt; mkdir d; echo 1 >d/kept; echo 1 >d/lost; annal snapshot create . then
        echo 2 >d/kept; rm d/lost; echo 2 >d/newer",
    );
    let (browser, _server) = own_page(&scratch, "#/d?at=then");
    browser.double_click("//button[.='Restore this folder']");
    browser.shows(
        "dialog h3",
        "1 will be deleted|1 will be changed|1 will be added",
    );
    browser.shows("dialog li", "d/newer|d/kept|d/lost");
    browser.look_at("restore");
    browser.answer("Cancel");
    browser.until("document.activeElement.textContent === 'Restore this folder'");
    browser.press(ENTER);
    browser.shows("dialog .deleted li", "d/newer");
    scratch.sh("echo unseen >mnt/d/newest");
    browser.answer("Restore");
    browser.shows(
        ".notice strong",
        "Nothing was done, because the files have changed since you were shown them.",
    );
    scratch.sh(r#"same "$(cat mnt/d/* | xargs)" "2 2 unseen""#);

    browser.go("#/d/kept?v=1");
    browser.double_click("//button[.='Restore this version']");
    browser.shows(NOTICE, "Restored kept.");
    scratch.sh(r#"same "$(cat mnt/d/kept)" 1; same "$(annal log mnt/d/kept --json | wc -l)" 3"#);
    browser.double_click("//button[.='Undo']");
    browser.shows(NOTICE, "Undone.");
    scratch.sh(r#"same "$(cat mnt/d/kept)" 2; same "$(annal log mnt/d/kept --json | wc -l)" 4"#);
    browser.until("document.activeElement !== document.body");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn an_action_is_shown_and_undone_and_later_work_stays() {
    let scratch = Scratch::mounted();
    scratch.sh("mkdir mnt/d; cd mnt/d; seq 9 | typed tee a b >/dev/null; typed sed -i s/2/two/ a b; typed touch ../elsewhere");
    let (browser, _server) = own_page(&scratch, "#/d");
    browser.shows(NAMES, "a|b");
    browser.click("//a[.='Activity']");
    browser.shows(".action:nth-child(-n+2) strong", "sed|tee");
    browser.click("//summary[contains(., 'sed')]");
    browser.shows(".patch h2 a", "a|b");
    browser.shows(".sides ins", "two|two");
    browser.look_at("activity");
    scratch.sh("typed perl -pi -e 's/9/nine/' mnt/d/a; typed perl -pi -e 's/two/deux/' mnt/d/b");
    browser.shows(".action:nth-child(-n+3) strong", "perl|perl|sed");
    browser.shows(".sides ins", "two|two");
    browser.click("//button[@aria-label='Undo sed']");
    browser.shows("dialog .conflict bdi", "d/b");
    browser.look_at("undo-conflict");
    browser.answer("Keep the later changes");
    browser.shows("dialog li", "d/a");
    browser.answer("Undo");
    browser.shows(NOTICE, "Undone.");
    scratch.sh(r#"same "$(cat mnt/d/a | xargs)" "1 2 3 4 5 6 7 8 nine"; grep deux mnt/d/b"#);
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_job_is_reviewed_alone_and_merged_or_discarded() {
    let scratch = Scratch::mounted();
    scratch.sh("cd mnt; echo base >both; echo base >own
        annal run --name agent -- sh -c 'echo new >added; echo theirs >both'
        annal run --name junk -- touch litter; echo ours >both; echo later >own");
    let (browser, _server) = own_page(&scratch, "#branches");
    browser.shows(NAMES, "main|agent|junk");
    browser.look_at("branches");
    browser.go("#/?at=agent&compare=1");
    browser.shows(".banner > span", "This is the branch “agent”.");
    browser.shows("main button.primary, main a[href*=compare]", "");
    browser.click("//a[.='Review its changes']");
    browser.shows(".patch h2", "addedadded|bothmodified");
    browser.shows(".conflict bdi", "both");
    browser.look_at("review");
    scratch.sh("cd mnt; annal run --name agent -- sh -c 'echo unseen >added'");
    browser.click("//button[.='Merge']");
    browser.shows(
        ".notice strong",
        "Nothing was done, because it has changed since your review.",
    );
    browser.shows("td.ins", "unseen|theirs");
    browser.click("//button[.='Merge']");
    browser.answer("Take the branch’s");
    browser.shows("dialog li", "both|added");
    browser.answer("Merge");
    browser.shows(NOTICE, "Merged agent: 2 changes.");
    scratch.sh(r#"same "$(cat mnt/{added,both,own} | xargs)" "unseen theirs later""#);

    browser.click("//a[.='junk']");
    browser.click("//button[.='Discard']");
    browser.answer("Discard");
    browser.shows(NOTICE, "Discarded junk.");
    scratch.sh("fails 'no such' ls mnt/.@@junk/litter mnt/litter");
    browser.click("//a[.='Volume']");
    browser.click("//button[@aria-label='Restore junk']");
    scratch.until("ls mnt/.@@junk/litter");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn the_volume_tells_of_the_alarm_of_space_and_of_the_stores_that_it_lacks() {
    let scratch = Scratch::new();
    scratch.sh("mkdir mnt; annal init disk-a disk-b disk-c; annal mount disk-a mnt; cd mnt
        noise 3M >film; sync film; rm film
        for n in $(seq 20); do seq $n $((n * 300)) | sed 's/$/ is a line of a letter/' >letter$n; done; cp letter1 ..
        for f in letter*; do openssl enc -aes-256-ctr -pbkdf2 -iter 1 -k x -in $f -out .part; mv .part $f; done");
    let (browser, _server) = own_page(&scratch, "#volume");
    browser.shows(".alarm p bdi", "openssl");
    browser.until("document.body.innerText.match(/film\\s*history\\s+3.0 MiB/) !== null");
    browser.look_at("alarm");
    browser.click("//section[contains(@class, 'alarm')]//a[.='letter1']");
    browser.click("//button[.='Restore this version']");
    scratch.until("cmp letter1 mnt/letter1");
    browser.click("//a[.='Volume']");
    browser.click("//button[.='Clear the alarm']");
    browser.answer("Clear");
    browser.shows(".alarm", "");
    assert!(scratch.json("annal status mnt")[0]["alarm"].is_null());

    scratch.sh("mv disk-b away-b; mv disk-c away-c; date >mnt/new; timeout 5 sync mnt/new || true");
    browser.shows(".tile .light", "cannot write");
    let missing = ["disk-b", "disk-c"].map(|name| scratch.path(name).display().to_string());
    browser.shows(".shortage li", &missing.join("|"));
    browser.look_at("shortage");
    scratch.sh("mv away-b disk-b; mv away-c disk-c");
    browser.shows(".shortage", "");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn the_page_of_a_read_only_mount_changes_nothing() {
    let scratch = Scratch::mounted();
    scratch.sh("annal branch create mnt a; annal branch create mnt b; mkdir ro; annal mount --branch a --read-only mnt ro");
    let (_server, urls) = scratch.serve("web ro", 1);
    let (site, token) = urls[0].split_once("#/?token=").unwrap();
    let answer = scratch.sh(&format!(
        "curl -sS -X POST -u any:{token} '{site}api/do/discard?branch=b'"
    ));
    assert!(answer.contains("this page is read-only"), "{answer}");
    scratch.sh("ls mnt/.@@b");
}

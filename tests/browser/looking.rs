//! The timeline, the list of versions and search.

use super::{ENTER, NAMES, NOTICE, own_page};
use crate::support::Scratch;

#[test]
fn the_timeline_steps_zooms_stays_current_and_goes_back() {
    let scratch = Scratch::mounted();
    scratch.sh("cd mnt; mkdir d; for name in a b c; do sleep 2; typed touch d/$name; typed touch other; done; sleep 4");
    let (browser, _server) = own_page(&scratch, "#/d");
    let press = |label: &str| browser.click(&format!("//button[@aria-label='{label}']"));
    browser.shows(NAMES, "a|b|c");
    for (label, names) in [
        ("Previous change", "a|b"),
        ("Previous change", "a"),
        ("Next change", "a|b"),
    ] {
        press(label);
        browser.shows(NAMES, names);
    }
    browser.run("history.back()");
    browser.shows(NAMES, "a");
    browser.run("history.forward()");
    browser.shows(NAMES, "a|b");

    let bars = "[...document.querySelectorAll('.bars i')].filter(bar => parseFloat(bar.style.height) > 0).length";
    browser.until(&format!("{bars} === 3"));
    scratch.sh("touch mnt/d/later");
    browser.until(&format!("{bars} === 4"));
    browser.shows(NAMES, "a|b");
    for _ in 0..3 {
        let span = browser.run("document.querySelector('.ends').textContent");
        press("Zoom in");
        if browser.run("location.hash.includes('span=2&')") == true {
            break;
        }
        browser.until(&format!(
            "document.querySelector('.ends').textContent !== {span}"
        ));
    }
    browser.until(&format!("{bars} === 1"));
    browser.look_at("zoomed");
    browser.click("//option[.='All time']");
    browser.until(&format!("{bars} >= 4"));
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn versions_are_compared_in_order_and_their_list_keeps_its_place() {
    let scratch = Scratch::mounted();
    let then = scratch.sh("for n in $(seq 40); do echo $n >mnt/f; [ $n != 20 ] || now; done");
    let (browser, _server) = own_page(&scratch, &format!("#/f?at={then}"));
    for (version, removed, added) in [(10, "10", "20"), (30, "20", "30")] {
        browser.click(&format!("//option[.='Compare with version {version}']"));
        browser.shows("td.del, td.ins", &format!("{removed}|{added}"));
    }
    browser.click("//a[strong='Version 5']");
    browser.shows(".bar h2", "Version 5");
    let top = "document.querySelector('.versions').scrollTop";
    let before = browser.run(top);
    browser.click("//a[strong='Version 6']");
    browser.shows(".bar h2", "Version 6");
    browser.until(&format!(
        "{before} > 1000 && {top} === {before} && document.activeElement.dataset.key === 'v6'"
    ));
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_deleted_name_with_the_marker_in_it_is_opened_and_restored() {
    let scratch = Scratch::mounted();
    scratch.sh("cd mnt; echo plain >a; mkdir logo@@2x; for name in a@@b.txt a@@v1.old logo@@2x/icon; do echo $name >$name; done
        rm -r a@@b.txt a@@v1.old logo@@2x");
    let (browser, _server) = own_page(&scratch, "#/?deleted=1");
    for path in ["a@@b.txt", "a@@v1.old", "logo@@2x/icon"] {
        browser.go("#/?deleted=1");
        for name in path.split('/') {
            browser.click(&format!("//td/a[.='{name}']"));
        }
        browser.shows(".code td", path);
        browser.click("//button[.='Restore this version']");
        browser.shows(
            NOTICE,
            &format!("Restored {}.", path.rsplit('/').next().unwrap()),
        );
        scratch.sh(&format!(
            r#"same "$(cat mnt/{path})" {path}; same "$(cat mnt/a)" plain"#
        ));
    }
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn search_gives_each_file_once_despite_swaps_and_accents_and_opens_at_the_line() {
    let scratch = Scratch::mounted();
    scratch.sh(
        "cd mnt; for n in $(seq 1100); do echo invoice $n >busy; done
        { seq 7000; echo 'an invoice for Zoë'; seq 9000; } >long",
    );
    let (browser, _server) = own_page(&scratch, "#/");
    browser.press(&format!("/invocie{ENTER}"));
    browser.shows(".results .code td", "invoice 1100|an invoice for Zoë");
    browser.go("#search?q=Zoe");
    browser.shows(".results mark", "Zoë");
    browser.click("//a[.='7001']");
    browser.shows(".marked > *", "7001|an invoice for Zoë");
    browser.until(
        "Math.abs(document.querySelector('.marked').getBoundingClientRect().top - 380) < 380",
    );
    assert_eq!(browser.errors(), [""; 0]);
}

//! The history browser, in Chromium.

mod changes;
mod connection;
mod documents;
mod files;
mod looking;

use crate::support::Scratch;
use crate::support::browser::Browser;
use crate::support::team::{Server, Team};

const ENTER: &str = "\u{e007}";
const END: &str = "\u{e010}";
const NAMES: &str = "td.name a";

const NOTICE: &str = ".notice p";

/// The user's own page for the mount at `mnt`, at this view.
fn own_page<'a>(scratch: &'a Scratch, hash: &str) -> (Browser<'a>, Server) {
    let (server, urls) = scratch.serve("web mnt", 1);
    let browser = Browser::new(scratch);
    browser.open(&urls[0]);
    browser.shows("h1", "mnt");
    browser.go(hash);
    (browser, server)
}

const PROJECT: &str = r#"
    cd work; mkdir -p field-notes maps src
    cat >field-notes/survey.md <<'TEXT'
# Estuary survey

The sandbar has moved 40 m north since March.
We counted 212 oystercatchers at low tide.

## To do

- Recalibrate the salinity probe
- Ask the harbour office for tide tables
TEXT
    echo '# Estuary' >README.md; cp /usr/include/linux/{fs,tcp,udp,stat}.h src; sleep 0.3
    sed -i 's/40 m north/55 m north-east/; s/212/230/; /harbour/d' field-notes/survey.md
    echo '- Photograph the new channel' >>field-notes/survey.md
    seq 300 >tides.csv; annal snapshot create . spring; annal branch create . new-probe; sleep 0.3
    echo '<svg xmlns="http://www.w3.org/2000/svg" width="480" height="240"><path d="M0 200Q120 20 240 140T480 60V240H0z" fill="teal"/></svg>' >maps/coast.svg
    cp field-notes/survey.md ../last; rm field-notes/survey.md; echo 'Ran aground.' >field-notes/log.txt
"#;

#[test]
fn a_deleted_file_is_found_despite_a_typo_compared_and_restored() {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "mkdir work; annal init disk-a disk-b disk-c; annal mount disk-a work\n{PROJECT}"
    ));
    let (_server, urls) = scratch.serve("web work", 1);
    let browser = Browser::new(&scratch);
    browser.open(&urls[0]);
    browser.shows(NAMES, "field-notes|maps|src|README.md|tides.csv");
    assert_eq!(
        browser.run("location.hash"),
        "#/",
        "the token leaves the address"
    );

    browser.press(&format!("/oistercatchers{ENTER}"));
    browser.shows(".results li:first-child mark", "oystercatchers");
    browser.shows(".results li:first-child .tag", "deleted");
    browser.look_at("search");
    browser.click("//a[.='field-notes/survey.md']");
    browser.shows(".marked td", "We counted 230 oystercatchers at low tide.");
    browser.look_at("file");
    browser.click("//option[.='Compare with version 1']");
    browser.shows(
        ".sides del",
        "40 m north|212|Ask the harbour office for tide tables",
    );
    browser.shows(
        ".sides ins",
        "55 m north-east|230|Photograph the new channel",
    );
    browser.look_at("compare");
    browser.until(
        "document.querySelector('td.ins').offsetWidth > 5 * \
         document.querySelector('th.ins').offsetWidth",
    );
    browser.click("//button[.='Restore this version']");
    browser.shows(".notice p", "Restored survey.md.");
    scratch.sh("cmp last work/field-notes/survey.md");
    browser.press(ENTER);
    browser.shows(".notice p", "Undone.");
    scratch.sh("same \"$(ls work/field-notes)\" log.txt");

    browser.click("//a[.='field-notes']");
    browser.click("//label[.='Show deleted']");
    browser.shows("tr.gone td.name a[href*='survey']", "survey.md");
    browser.look_at("deleted");
    scratch.sh("rm -r work/field-notes");
    browser.click("//a[.='work']");
    browser.click("//tr[@class='gone']//a[.='field-notes']");
    browser.click("//tr[contains(., 'log.txt')]//button");
    scratch.until("grep aground work/field-notes/log.txt");

    browser.click("//a[.='Volume']");
    browser.shows(".light", "ok|ok|ok|ok");
    scratch.sh("mv disk-c unplugged; date >work/README.md; sync work");
    browser.shows(".light", "degraded|ok|ok|not answering");
    browser.look_at("volume");
    browser.click("//a[.='spring']");
    browser.click("//a[.='Compare with now']");
    browser.shows("h2 .tag", "modified|added|deleted|added");
    browser.look_at("changes");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn the_timeline_shows_the_tree_as_it_was_and_files_come_and_go() {
    let team = Team::with_gateways();
    team.sh(&format!(
        "ln -s admin work; noise 1M >sent.bin; touch admin/first; sleep 3\n{PROJECT}"
    ));
    let browser = Browser::new(&team);
    browser.open(&format!("http://{}/", team.gateways[2]));
    browser.look_at("sign-in");
    browser.type_into(
        "//input[@id='token']",
        &format!("{}{ENTER}", team.sh("echo $TOKEN")),
    );
    browser.shows(NAMES, "field-notes|maps|src|first|README.md|tides.csv");
    browser.until(
        "[...document.querySelectorAll('.bars i')].filter(bar => \
             parseFloat(bar.style.height) > 0).length > 1",
    );
    browser.look_at("folder");
    browser.drag("//input[@type='range']", 500, -530);
    browser.until("location.hash.includes('at=')");
    browser.shows(NAMES, "");
    browser.press(END);
    browser.shows(".timeline strong", "Now");
    browser.run(&format!(
        "location.hash = '#/?at={}'",
        team.sh(
            "date -ur admin/first +%FT%T.%NZ | xargs -I{} date -ud '{} + 1 second' +%FT%T.%3NZ"
        )
    ));
    browser.shows(NAMES, "first");
    browser.look_at("moment");
    browser.click("//button[.='Restore this folder']");
    browser.answer("Restore");
    team.until("same \"$(ls admin)\" first");
    browser.shows(".notice button:not(.plain)", "Undo");
    team.sh("touch admin/later");
    browser.click("//button[.='Undo']");
    team.until("test -e admin/src/fs.h");
    team.sh("test -e admin/later; rm admin/later");

    browser.click("//button[.='Back to now']");
    browser.click("//a[.='maps']");
    browser.shows(NAMES, "coast.svg");
    browser.type_into(
        "//input[@type='file']",
        team.path("sent.bin").to_str().unwrap(),
    );
    browser.shows(NAMES, "coast.svg|sent.bin");
    team.sh("cmp sent.bin admin/maps/sent.bin; touch admin/maps/live");
    browser.shows(NAMES, "coast.svg|live|sent.bin");
    browser.click("//a[@download='sent.bin']");
    team.until("cmp sent.bin downloads/sent.bin");
    browser.click("//a[@download='maps.tar']");
    team.until("tar -xOf downloads/maps.tar --wildcards '*sent.bin' | cmp - sent.bin");
    browser.click("//a[.='coast.svg']");
    browser.until("document.querySelector('img.media')?.naturalWidth === 480");
    browser.look_at("picture");
    team.sh("annal share revoke admin $TOKEN");
    browser.shows(".sign-in strong", "The token has been revoked.");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn hostile_names_and_contents_stay_text() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"
        cd mnt; attack='<img src=x onerror="window.attacked=1">'; mkdir "$attack"
        for name in "$attack/$attack.html" $'\xff?a=#&%41+' $'line\nbreak' $'txt.\u202eexe' 'a@@b'; do echo "$attack" >"$name"; echo "<script>$attack" >>"$name"; done
        echo '<svg xmlns="http://www.w3.org/2000/svg" onload="top.attacked=1" width="9" height="9"/>' >x.svg; ln -s "$attack" y
    "#);
    let (_server, urls) = scratch.serve("web mnt", 1);
    let browser = Browser::new(&scratch);
    let attack = r#"<img src=x onerror="window.attacked=1">"#;
    browser.open(&urls[0]);
    let names = [
        attack,
        "a@@b",
        r"line\u{a}break",
        r"txt.\u{202e}exe",
        "x.svg",
        "y",
        "\u{fffd}?a=#&%41+",
    ];
    browser.shows(NAMES, &names.join("|"));
    browser.look_at("names");
    for name in [names[1], names[2], names[3], names[6]] {
        browser.click(&format!("//a[.='{name}']"));
        browser.shows("h1", name);
        browser.shows(".code td", &format!("{attack}|<script>{attack}"));
        browser.click("//a[.='mnt']");
    }
    browser.click("//a[.='x.svg']");
    browser.until("document.querySelector('img.media')?.naturalWidth === 9");
    browser.type_into("//input[@id='words']", &format!("{attack}{ENTER}"));
    browser.shows("h1 bdi", attack);
    browser.until("document.querySelectorAll('.results .code').length === 5");
    browser.click(&format!("//a[.='{attack}/{attack}.html']"));
    browser.click("//option[.='Compare with version 1']");
    browser.shows("td.ins", &format!("<script>{attack}"));
    assert_eq!(
        browser.run("[window.attacked, document.querySelectorAll('main img, main script').length]"),
        serde_json::json!([null, 0])
    );
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn the_page_keeps_its_place_its_token_and_its_word() {
    let team = Team::with_gateways();
    team.sh(r"mkdir -p admin/{many,other,d/taken}; touch admin/many/{1..600} admin/other/x taken fine; printf 'a\r\n' >admin/d/f; echo a >admin/d/f");
    let browser = Browser::new(&team);
    let site = format!("http://{}/", team.gateways[2]);
    browser.open(&format!("{site}#/many?token={}", team.sh("echo $TOKEN")));
    browser.click("//button[@data-key='more']");
    browser.click("//a[.='590']");
    browser.shows("h1", "590");
    browser.run("history.back()");
    browser.until("scrollY > 5000 && document.querySelectorAll('td.name').length === 600");

    browser.open(&format!("{site}#/d/f@@v1"));
    browser.shows(".versions [aria-current] strong", "Version 1");
    browser.click("//option[.='Compare with version 2']");
    browser.shows(".sides del", "␍");

    let other = team.sh("annal share admin/other");
    browser.run(&format!("void (window.tab = open('#/?token={other}'))"));
    browser.until("tab.document.querySelector('td.name')?.textContent === 'x'");
    browser.run("tab.close()");
    browser.click("//a[.='d']");
    browser.shows(NAMES, "taken|f");
    browser.type_into(
        "//input[@type='file']",
        &format!(
            "{}\n{}",
            team.path("taken").display(),
            team.path("fine").display()
        ),
    );
    browser.shows("#uploads h2", "Uploaded 1 file, 1 failed");
    browser.shows(
        "#uploads strong",
        "Something that is not a file has that name.",
    );
    browser.click("//button[.='Sign out']");
    browser.shows("h1", "Sign in");
    assert_eq!(
        browser.run("localStorage.length + sessionStorage.length"),
        0
    );
    assert_eq!(browser.errors(), [""; 0]);
}

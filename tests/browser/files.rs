//! Working with files, over HTTPS and with a token for one folder.

use super::{ENTER, NAMES, NOTICE};
use crate::support::Scratch;
use crate::support::browser::Browser;
use crate::support::team::Server;

/// An admin has it at `admin`. The address returned opens `admin/box`, with its past.
fn served_over_https() -> (Server, Scratch, String) {
    let scratch = Scratch::new();
    scratch.sh(
        "annal init store; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
         -keyout key -out cert -subj /CN=files.example",
    );
    let (server, urls) = scratch.serve(
        "serve team=store --listen 127.0.0.1:0 --http 127.0.0.1:0 --tls-cert cert --tls-key key",
        2,
    );
    scratch
        .variables
        .borrow_mut()
        .push(("URL", urls[0].clone()));
    let token = scratch.sh(
        "join admin --admin >/dev/null; mkdir admin/box; touch admin/private
        annal share admin/box --rights rw --history | tee token",
    );
    let site = urls[1].split('/').nth(2).unwrap();
    (server, scratch, format!("https://{site}/#/?token={token}"))
}

fn select(browser: &Browser, name: &str) {
    browser.click(&format!("//input[@aria-label='Select {name}']"));
}

#[test]
fn files_are_made_renamed_moved_deleted_and_brought_back() {
    let (_server, scratch, url) = served_over_https();
    scratch.sh("cd admin/box; for name in a.txt b c; do echo $name >$name; done; ln -s b link");
    let browser = Browser::new(&scratch);
    browser.open(&url);
    browser.shows("header nav a", "Files|Activity|Volume");
    browser.click("//button[.='New folder']");
    browser.type_into("//dialog//input", &format!("x/y{ENTER}"));
    browser.until("document.querySelector('dialog input').validationMessage.includes('slash')");
    browser.answer("Cancel");
    browser.click("//button[.='New folder']");
    browser.type_into("//dialog//input", &format!(" Zoë #1? {ENTER}"));
    browser.shows(NAMES, "Zoë #1?|a.txt|b|c|link");

    select(&browser, "b");
    browser.click("//button[.='Rename']");
    browser.shows("dialog h2", "Rename b");
    browser.press(&format!("c{ENTER}"));
    browser.shows(".notice strong", "That name is taken.");
    select(&browser, "b");
    select(&browser, "a.txt");
    browser.click("//button[.='Rename']");
    browser.shows("dialog h2", "Rename a.txt");
    browser.press(&format!("notes{ENTER}"));
    browser.shows(NAMES, "Zoë #1?|b|c|link|notes.txt");

    scratch.sh("echo other >'admin/box/Zoë #1?/c'");
    for name in ["b", "c", "link"] {
        select(&browser, name);
    }
    browser.look_at("selection");
    browser.click("//button[.='Move']");
    browser.answer("Zoë #1?");
    browser.shows(".picker strong", "team/Zoë #1?");
    browser.look_at("move");
    browser.answer("Move here");
    browser.shows(
        NOTICE,
        "Moved 2 of 3.|That name is taken. Choose another, or move what has it.",
    );
    scratch.sh(r#"cd admin/box; same "$(cat c notes.txt Zo*/* | xargs)" "c a.txt b other b""#);

    browser.shows(NAMES, "Zoë #1?|c|notes.txt");
    select(&browser, "all");
    browser.click("//button[.='Delete']");
    browser.shows("dialog h2", "Delete 3 items?");
    browser.answer("Delete");
    browser.shows(NOTICE, "Deleted 3 items.");
    scratch.sh("silent ls admin/box");
    browser.click("//label[.='Show deleted']");
    browser.click("//tr[contains(., 'Zoë')]//button");
    browser.answer("Restore");
    scratch.until("grep other admin/box/Zo*/c");

    scratch.sh("typed sed -i s/other/spoilt/ admin/box/Zo*/c admin/private");
    browser.click("//a[.='Activity']");
    browser.click("//button[@aria-label='Undo sed']");
    browser.shows("dialog li", "Zoë #1?/c");
    browser.answer("Undo");
    scratch.until("grep other admin/box/Zo*/c");
    browser.click("//a[.='Volume']");
    browser.shows(".tile .light", "ok");
    scratch.sh("annal audit admin --json >audit; exits 1 grep -E 'denied|refused' audit");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn an_upload_is_cancelled_or_tried_again_and_its_failure_stays() {
    let (_server, scratch, url) = served_over_https();
    scratch.sh("noise 8M >large; echo old >admin/box/large; echo text | tee taken fine; mkdir admin/box/taken");
    let browser = Browser::new(&scratch);
    let send = |name: &str| {
        browser.type_into(
            "//input[@type='file']",
            scratch.path(name).to_str().unwrap(),
        )
    };
    browser.open(&url);
    send("taken");
    browser.shows("#uploads h2", "Uploaded 0 files, 1 failed");
    browser.limit_upload(100_000);
    send("large");
    send("fine");
    browser.until("document.querySelector('#uploads progress').value > 0");
    browser.look_at("uploads");
    browser.click("//li[contains(., 'large')]/button[.='Cancel']");
    browser.shows("#uploads h2", "Uploaded 1 file, 1 failed");
    scratch
        .sh(r#"cmp fine admin/box/fine; same "$(cat admin/box/large)" old; rmdir admin/box/taken"#);
    browser.limit_upload(-1);
    browser.click("//a[.='fine']");
    browser.shows("h1", "fine");
    browser.click("//button[.='Retry']");
    browser.shows("#uploads h2", "Uploaded 2 files");
    scratch.sh("cmp taken admin/box/taken");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_link_opens_one_folder_and_ends_with_the_token_that_made_it() {
    let (_server, scratch, url) = served_over_https();
    scratch.sh("mkdir admin/box/photos; echo 1 >admin/box/photos/a.tar.gz; echo 2 >admin/box/photos/a.tar.gz");
    let browser = Browser::new(&scratch);
    browser.open(&url);
    browser.shows(NAMES, "photos");
    browser.go("#/photos/a.tar.gz?v=1");
    browser.shows(".bar h2", "Version 1");
    browser.click("//a[.='Download']");
    scratch.until(r#"same "$(cat downloads/a\ \(20??-??-??\ ??.??.??\).tar.gz)" 1"#);

    browser.click("//a[.='photos']");
    browser.click("//button[.='Share']");
    browser.answer("Make a link");
    browser.until("document.querySelector('dialog input')?.readOnly === true");
    browser.look_at("share");
    let link = browser.run("document.querySelector('dialog input').value");
    browser.open(link.as_str().unwrap());
    browser.shows(NAMES, "a.tar.gz");
    browser.shows("header nav a", "Files|Volume");
    browser.shows("main button, main input", "");
    scratch.sh("touch admin/box/photos/b");
    browser.shows(NAMES, "a.tar.gz|b");
    // What has left the token's folder is beyond its links too.
    scratch.sh("mv admin/box/photos admin; touch admin/photos/secret");
    browser.run("location.reload()");
    browser.until("document.querySelector('main .trouble, main .remark') !== null");
    browser.shows(NAMES, "");
    scratch.sh("mv admin/photos admin/box");
    browser.run("location.reload()");
    browser.shows(NAMES, "a.tar.gz|b|secret");
    scratch.sh("annal share revoke admin $(cat token)");
    browser.shows("h1", "Sign in");
    assert_eq!(browser.errors(), [""; 0]);
}

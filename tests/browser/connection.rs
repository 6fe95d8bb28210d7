//! A server that goes away, and a token that ends.

use super::{NAMES, NOTICE};
use crate::support::browser::Browser;
use crate::support::team::Team;

const IS_LOST: &str = "!document.getElementById('lost').hidden";

#[test]
fn the_page_says_that_the_server_is_gone_and_goes_on_when_it_is_back() {
    let mut team = Team::with_gateways();
    team.sh("echo 1 >admin/f; echo 2 >admin/f");
    let outside = crate::support::Scratch::new();
    let browser = Browser::new(&outside);
    browser.open(&format!(
        "http://{}/#/?deleted=1&token={}",
        team.gateways[2],
        team.sh("echo $TOKEN")
    ));
    browser.shows(NAMES, "f");
    team.sh("kill -STOP $SERVER");
    browser.until(IS_LOST);
    team.sh("kill -CONT $SERVER; rm admin/f");
    browser.click("//tr[@class='gone']//button");
    browser.shows(NOTICE, "Restored f.");
    browser.shows("tr.gone", "");

    team.stop("TERM");
    browser.until(IS_LOST);
    browser.run("dispatchEvent(new Event('changed'))");
    browser.look_at("lost");
    browser.click("//a[@download='f']");
    browser.shows(".aside p:first-child", "f was not downloaded.");
    browser.click("//button[.='Undo']");
    browser.shows(
        ".aside p",
        "The server does not answer. Try again when it is back.",
    );

    team.start();
    team.until("touch admin/new");
    browser.shows(NAMES, "f|new");
    browser.until(&format!("!{IS_LOST}"));
    browser.click("//button[.='Undo']");
    team.until(r#"same "$(ls admin)" new"#);
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_token_that_expires_is_noticed_and_not_sent_again() {
    let team = Team::with_gateways();
    team.sh("touch admin/f");
    let browser = Browser::new(&team);
    let site = format!("http://{}/", team.gateways[2]);
    browser.open(&site);
    browser.open(&format!(
        "{site}#/?token={}",
        team.sh("annal share admin --history --for 10s")
    ));
    browser.shows(NAMES, "f");
    browser.until(
        "document.querySelector('.sign-in strong')?.textContent.startsWith('The token expired')",
    );
    browser.run("void (window.sent = 0, window.fetch = () => sent++)");
    browser.go("#volume");
    team.sh("sleep 6");
    assert_eq!(browser.run("sent"), 0);
    assert_eq!(browser.errors(), [""; 0]);
}

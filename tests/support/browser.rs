//! Chromium, through WebDriver. With `ANNAL_SCREENSHOTS` set to a folder, pictures of the views are
//! put there.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Scratch;
use super::team::Server;

pub struct Browser<'a> {
    scratch: &'a Scratch,
    url: String,
    _driver: Server,
}

impl<'a> Browser<'a> {
    /// It downloads into `downloads`.
    pub fn new(scratch: &'a Scratch) -> Self {
        let mut driver = Server(
            scratch
                .command("chromedriver")
                .arg("--port=0")
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let mut lines = BufReader::new(driver.0.stdout.as_mut().unwrap())
            .lines()
            .map(Result::unwrap);
        let port = lines
            .find_map(|line| {
                Some(
                    line.split_once("successfully on port ")?
                        .1
                        .trim_end_matches('.')
                        .to_owned(),
                )
            })
            .unwrap();
        let mut browser = Self {
            scratch,
            url: format!("http://127.0.0.1:{port}/session"),
            _driver: driver,
        };
        let flags = "--headless --disable-gpu --disable-quic --no-first-run \
             --disable-background-networking --disable-component-update --disable-sync \
             --no-proxy-server --disable-dev-shm-usage --lang=en-GB";
        let mut flags: Vec<&str> = flags.split(' ').collect();
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        if rustix::process::geteuid().is_root() {
            flags.push("--no-sandbox");
        }
        let options = json!({ "args": flags, "prefs": { "download.default_directory": scratch.path("downloads") } });
        let wanted = json!({
            "goog:chromeOptions": options, "goog:loggingPrefs": { "browser": "SEVERE" },
            // The tests sign their own certificates.
            "acceptInsecureCerts": true,
        });
        let session = browser
            .send("", json!({ "capabilities": { "alwaysMatch": wanted } }))
            .unwrap();
        browser.url += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.resize(1180, 760);
        browser
    }

    fn send(&self, path: &str, body: Value) -> Result<Value, Value> {
        let reply = self
            .scratch
            .command("curl")
            .args([
                "-sS",
                "-m",
                "120",
                &format!("{}{path}", self.url),
                "-d",
                &body.to_string(),
            ])
            .output()
            .unwrap();
        let value = serde_json::from_slice::<Value>(&reply.stdout).unwrap()["value"].take();
        if value.get("error").is_some() {
            Err(value["message"].clone())
        } else {
            Ok(value)
        }
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.send(
            "/goog/cdp/execute",
            json!({ "cmd": command, "params": parameters }),
        )
        .unwrap()
    }

    #[track_caller]
    fn retry<T>(&self, what: &str, attempt: impl Fn() -> Result<T, Value>) -> T {
        let deadline = Instant::now() + Duration::from_secs(40);
        loop {
            match attempt() {
                Ok(done) => return done,
                Err(why) if Instant::now() > deadline => {
                    panic!(
                        "{what}: {why}\n{}\n{:?}",
                        self.run("document.body.innerText"),
                        self.errors()
                    )
                }
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }

    /// For each command, the element is found anew, since the page may have been drawn again.
    #[track_caller]
    fn with_element(&self, xpath: &str, act: impl Fn(&Value, &str) -> Result<Value, Value>) {
        self.retry(xpath, || {
            let found = self.send("/element", json!({ "using": "xpath", "value": xpath }))?;
            act(
                &found,
                &format!(
                    "/element/{}",
                    found
                        .as_object()
                        .unwrap()
                        .values()
                        .next()
                        .unwrap()
                        .as_str()
                        .unwrap()
                ),
            )
        });
    }

    pub fn open(&self, url: &str) {
        self.send("/url", json!({ "url": url })).unwrap();
    }

    pub fn run(&self, expression: &str) -> Value {
        self.send(
            "/execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
        .unwrap()
    }

    /// Waits for the texts of what a selector finds to be these, joined by `|`.
    #[track_caller]
    pub fn shows(&self, selector: &str, expected: &str) {
        let script = format!(
            "[...document.querySelectorAll({})].map(found => found.textContent).join('|')",
            json!(selector)
        );
        self.retry(&format!("{selector} is not {expected}"), || {
            match Some(self.run(&script)).filter(|seen| seen != expected) {
                Some(error) => Err(error),
                None => Ok(()),
            }
        });
    }

    #[track_caller]
    pub fn until(&self, expression: &str) {
        self.retry(expression, || {
            match Some(self.run(expression)).filter(|seen| *seen != true) {
                Some(error) => Err(error),
                None => Ok(()),
            }
        });
    }

    #[track_caller]
    pub fn click(&self, xpath: &str) {
        self.with_element(xpath, |_, element| {
            self.send(&format!("{element}/click"), json!({}))
        });
    }

    #[track_caller]
    pub fn type_into(&self, xpath: &str, text: &str) {
        self.with_element(xpath, |_, element| {
            self.send(&format!("{element}/value"), json!({ "text": text }))
        });
    }

    /// Sends keys to whatever has the focus.
    pub fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.send(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes.collect::<Vec<_>>() }] }),
        )
        .unwrap();
    }

    /// Drags across an element, between two distances from its middle.
    pub fn drag(&self, xpath: &str, from: i32, to: i32) {
        self.with_element(xpath, |element, _| {
            let go = |x| json!({ "type": "pointerMove", "origin": element, "x": x, "y": 0, "duration": 100 });
            let button = |kind| json!({ "type": kind, "button": 0 });
            let steps = [go(from), button("pointerDown"), go(to), button("pointerUp")];
            self.send("/actions", json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": steps }] }))
        });
    }

    pub fn double_click(&self, xpath: &str) {
        self.with_element(xpath, |element, _| {
            let button = |kind| json!({ "type": kind, "button": 0 });
            let steps = [
                json!({ "type": "pointerMove", "origin": element, "x": 0, "y": 0 }),
                button("pointerDown"),
                button("pointerUp"),
                json!({ "type": "pause", "duration": 200 }),
                button("pointerDown"),
                button("pointerUp"),
            ];
            self.send(
                "/actions",
                json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": steps }] }),
            )
        });
    }

    /// Presses the dialog's button that has this label.
    #[track_caller]
    pub fn answer(&self, label: &str) {
        self.click(&format!("//dialog//button[.='{label}']"));
    }

    /// Goes to another view of the open page.
    pub fn go(&self, hash: &str) {
        self.run(&format!("location.hash = {}", json!(hash)));
    }

    /// In bytes a second. With -1, there is no limit.
    pub fn limit_upload(&self, rate: i64) {
        self.devtools("Network.enable", json!({}));
        let link = json!({ "offline": false, "latency": 0, "downloadThroughput": -1, "uploadThroughput": rate });
        self.devtools("Network.emulateNetworkConditions", link);
    }

    /// Prints a web page to a PDF.
    pub fn print(&self, html: &str, path: &str) {
        self.open(&format!("data:text/html;charset=utf-8,{html}"));
        let printed = self.send("/print", json!({})).unwrap();
        std::fs::write(self.scratch.path("printed"), printed.as_str().unwrap()).unwrap();
        self.scratch.sh(&format!("base64 -d printed >{path}"));
    }

    pub fn resize(&self, width: u32, height: u32) {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500 }),
        );
    }

    /// Requires that the view fits a phone as well as a desk.
    #[track_caller]
    pub fn look_at(&self, name: &str) {
        for (width, scheme) in [
            (390, "light"),
            (390, "dark"),
            (1180, "dark"),
            (1180, "light"),
        ] {
            self.resize(width, 760);
            self.devtools(
                "Emulation.setEmulatedMedia",
                json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
            );
            assert_eq!(
                self.run("document.documentElement.scrollWidth"),
                self.run("document.documentElement.clientWidth"),
                "{name} at {width}"
            );
            if let Ok(folder) = std::env::var("ANNAL_SCREENSHOTS") {
                std::fs::write(
                    self.scratch.path("picture"),
                    self.devtools("Page.captureScreenshot", json!({}))["data"]
                        .as_str()
                        .unwrap(),
                )
                .unwrap();
                self.scratch.sh(&format!(
                    "base64 -d picture >'{folder}/{name}-{width}-{scheme}.png'"
                ));
            }
        }
    }

    /// What the console has said, but for requests that the server has refused.
    pub fn errors(&self) -> Vec<Value> {
        let log = self.send("/se/log", json!({ "type": "browser" })).unwrap();
        log.as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["source"] != "network")
            .cloned()
            .collect()
    }
}

impl Drop for Browser<'_> {
    fn drop(&mut self) {
        let _ = self
            .scratch
            .command("curl")
            .args(["-s", "-m", "30", "-X", "DELETE", &self.url])
            .output();
    }
}

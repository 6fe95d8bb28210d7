//! MinIO behind a proxy that misbehaves as it is told to.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::support::Scratch;
use crate::support::servers::Server;

#[derive(Clone)]
pub enum Act {
    Pass,
    /// With a status and a body.
    Answer(u16, String),
    /// Closes the connection without a word.
    Reset,
    /// Keeps the connection open and says nothing.
    Swallow,
    /// Passes the request on, and sends this share of the reply.
    Cut(f32),
}

pub fn error(status: u16, code: &str, message: &str) -> Act {
    Act::Answer(
        status,
        format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>"),
    )
}

/// Gets a request's first line and headers.
type Rule = Box<dyn FnMut(&str) -> Act + Send>;

pub struct Front {
    rule: Arc<Mutex<Rule>>,
    pub minio: Server,
}

impl Front {
    /// The scratch folder's scripts then go through it. `$MINIO` is the way around it.
    pub fn new(scratch: &Scratch) -> Self {
        let minio = Server::minio(scratch);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        scratch.variables.borrow_mut().extend([
            ("AWS_ENDPOINT_URL", endpoint.clone()),
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", endpoint),
            ("MINIO", minio.endpoint.clone()),
        ]);
        let rule: Arc<Mutex<Rule>> = Arc::new(Mutex::new(Box::new(|_| Act::Pass)));
        let shared = rule.clone();
        let target = minio.endpoint.replace("http://", "");
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let rule = shared.clone();
                let target = target.clone();
                std::thread::spawn(move || relay(&near, &target, &rule));
            }
        });
        Self { rule, minio }
    }

    pub fn set(&self, rule: impl FnMut(&str) -> Act + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
    }

    /// Does this to every request, from the next one on, for a time.
    pub fn for_seconds(&self, seconds: u64, act: Act) {
        let mut start = None;
        self.set(move |_| {
            let is_over =
                start.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(seconds);
            if is_over { Act::Pass } else { act.clone() }
        });
    }

    /// Does these things to the next requests that hold all the words, one to each. Returns those
    /// that are left to do.
    pub fn in_turn(&self, words: &'static [&str], acts: &[Act]) -> Arc<Mutex<Vec<Act>>> {
        let left = Arc::new(Mutex::new(acts.iter().rev().cloned().collect::<Vec<_>>()));
        let shared = left.clone();
        self.set(move |head| {
            if words.iter().all(|word| head.contains(word)) {
                shared.lock().unwrap().pop().unwrap_or(Act::Pass)
            } else {
                Act::Pass
            }
        });
        left
    }
}

/// One request for each connection.
fn relay(mut near: &TcpStream, target: &str, rule: &Mutex<Rule>) -> io::Result<()> {
    let mut reader = BufReader::new(near);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Ok(());
        }
    }
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body)?;
    let act = rule.lock().unwrap()(&head);
    let share = match act {
        Act::Pass => 1.0,
        Act::Cut(share) => share,
        Act::Reset => return Ok(()),
        Act::Swallow => return io::copy(&mut reader, &mut io::sink()).map(drop),
        Act::Answer(status, body) => {
            // The metadata service's token needs its lifetime.
            let headers = "connection: close\r\nx-aws-ec2-metadata-token-ttl-seconds: 600";
            return write!(
                near,
                "HTTP/1.1 {status} Told\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    };
    let mut far = TcpStream::connect(target)?;
    far.write_all(
        head.replace("\r\n\r\n", "\r\nconnection: close\r\n\r\n")
            .as_bytes(),
    )?;
    far.write_all(&body)?;
    let mut reply = Vec::new();
    far.read_to_end(&mut reply)?;
    near.write_all(&reply[..(reply.len() as f64 * f64::from(share)) as usize])
}

//! NFS, 9P and HTTP, each on a port of the loopback address.
//!
//! An input that starts with 255 is sent as it is. Any other is put in requests that are right as
//! far as their arguments, or few would get that far. Each target returns the answers.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, LazyLock};

use annal_gate::{Export, Tree};
use annal_sim::{Op, World};
use annal_web::{Door, Host, Parameters, Problem, Sink};

use crate::parts;

const MAX_ANSWER_BYTES: u64 = 1 << 16;

fn new_tree() -> Tree {
    let mut world = World::new(1, 1, 1);
    world.memory_bytes = 64 << 20;
    let mut driver = world.mount().driver;
    driver.apply(&Op::Mkdir("/d".into())).unwrap();
    driver.save("/f", &[7; 5000]).unwrap();
    Tree {
        files: driver.files,
        caller: driver.caller,
        shortcuts: Arc::new(()),
    }
}

fn listen(serve: fn(TcpListener, &[Arc<Export>])) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let export = Arc::new(Export::new("v".into(), 1, || Ok(new_tree())));
    std::thread::spawn(move || serve(listener, &[export]));
    address
}

fn exchange(address: SocketAddr, requests: &[u8], ends_sending: bool) -> Vec<u8> {
    let mut socket = TcpStream::connect(address).unwrap();
    // The server may hang up at any point.
    let _ = socket.write_all(requests);
    if ends_sending {
        let _ = socket.shutdown(Shutdown::Write);
    }
    let mut answers = Vec::new();
    let _ = socket.take(MAX_ANSWER_BYTES).read_to_end(&mut answers);
    answers
}

fn rpc_call(program: u32, procedure: u32, arguments: &[u8]) -> Vec<u8> {
    let record_mark = 1 << 31 | (40 + arguments.len() as u32);
    let words = [record_mark, 1, 0, 2, program, 3, procedure, 0, 0, 0, 0];
    [words.map(u32::to_be_bytes).as_flattened(), arguments].concat()
}

/// Each part is a procedure's number, and its arguments after the root's handle.
pub fn nfs(input: &[u8]) -> Vec<u8> {
    static SERVER: LazyLock<(SocketAddr, Vec<u8>)> = LazyLock::new(|| {
        let address = listen(|listener, exports| annal_nfs::serve(&listener, exports, 1));
        let mounted = exchange(address, &rpc_call(100_005, 1, b"\0\0\0\x02/v\0\0"), true);
        // The handle lies between the status and the one flavour of credentials.
        (address, mounted[32..mounted.len() - 8].to_vec())
    });
    let (address, root) = &*SERVER;
    if let [255, raw @ ..] = input {
        return exchange(*address, raw, true);
    }
    let mut calls = Vec::new();
    for (procedure, arguments) in parts(input).filter_map(<[u8]>::split_first) {
        calls.extend(rpc_call(
            100_003,
            u32::from(procedure % 22),
            &[root, arguments].concat(),
        ));
    }
    exchange(*address, &calls, true)
}

fn ninep_message(kind: u8, body: &[u8]) -> Vec<u8> {
    [
        &(7 + body.len() as u32).to_le_bytes()[..],
        &[kind, 0, 0],
        body,
    ]
    .concat()
}

/// Each part is a message's kind and body. The root has the number 0.
pub fn ninep(input: &[u8]) -> Vec<u8> {
    static SERVER: LazyLock<SocketAddr> =
        LazyLock::new(|| listen(|listener, exports| annal_ninep::serve(&listener, exports)));
    if let [255, raw @ ..] = input {
        return exchange(*SERVER, raw, true);
    }
    let version = ninep_message(100, b"\0\x20\0\0\x08\x009P2000.L");
    let mut messages = [version, ninep_message(104, &[0; 16])].concat();
    for (kind, body) in parts(input).filter_map(<[u8]>::split_first) {
        messages.extend(ninep_message(*kind, body));
    }
    exchange(*SERVER, &messages, true)
}

/// It lets in every token.
#[derive(Clone)]
struct OpenDoor(Tree);

impl Host for OpenDoor {
    fn admit(&self, _: &str) -> Result<Arc<dyn Door>, Problem> {
        Ok(Arc::new(self.clone()))
    }

    fn health(&self) -> (String, bool) {
        ("ok".into(), true)
    }
}

impl Door for OpenDoor {
    fn volume(&self) -> &str {
        "v"
    }

    fn user(&self) -> String {
        "fuzzer".into()
    }

    fn tree(&self) -> Tree {
        self.0.clone()
    }

    fn place(&self) -> Vec<u8> {
        Vec::new()
    }

    fn is_read_only(&self) -> bool {
        false
    }

    fn reach(&self) -> annal_web::Reach {
        annal_web::Reach::User
    }

    fn may_share(&self) -> bool {
        false
    }

    fn answer(&self, _: &str, _: &Parameters, _: Sink) -> Result<(), Problem> {
        Ok(())
    }
}

const METHODS: [&str; 10] = [
    "GET",
    "PUT",
    "DELETE",
    "MKCOL",
    "COPY",
    "MOVE",
    "PROPFIND",
    "PROPPATCH",
    "LOCK",
    "UNLOCK",
];
const HEADERS: [&str; 12] = [
    "Content-Range",
    "Cookie",
    "Depth",
    "Destination",
    "If",
    "If-Match",
    "If-Modified-Since",
    "If-Range",
    "Lock-Token",
    "Range",
    "Timeout",
    "X-OC-Mtime",
];

/// A byte for the method and one for a header, and then the path, that header's value and the
/// body, with a newline between them.
pub fn http(input: &[u8]) -> Vec<u8> {
    static SERVER: LazyLock<(SocketAddr, annal_web::Running)> = LazyLock::new(|| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let options = annal_web::Options {
            tls: None,
            names: Vec::new(),
        };
        (
            address,
            annal_web::start(listener, Arc::new(OpenDoor(new_tree())), options).unwrap(),
        )
    });
    let (method, header, rest) = match input {
        [255, raw @ ..] => return exchange(SERVER.0, raw, true),
        [method, header, rest @ ..] => (usize::from(*method), usize::from(*header), rest),
        _ => return Vec::new(),
    };
    let mut lines = rest.splitn(3, |byte| *byte == b'\n');
    let [path, value, body] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    let mut request = format!("{} /dav/v/", METHODS[method % METHODS.len()]).into_bytes();
    request.extend(path);
    request.extend(b" HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer t\r\nConnection: close");
    request.extend(format!("\r\nContent-Length: {}\r\n", body.len()).bytes());
    request.extend(format!("{}: ", HEADERS[header % HEADERS.len()]).bytes());
    request.extend([value, b"\r\n\r\n", body].concat());
    exchange(SERVER.0, &request, false)
}

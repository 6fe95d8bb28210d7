//! A TCP relay on loopback that adds delay, and can limit the rate.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

const PIECE_BYTES: usize = 256 << 10;
/// On a link of limited rate, connections take turns with pieces of this size.
const TURN_BYTES: usize = 16 << 10;
const PIECES_IN_FLIGHT: usize = 4096;

#[derive(Clone, Copy)]
pub struct Link {
    pub round_trip: Duration,
    /// In each direction, for all connections together.
    pub bits_per_second: Option<u32>,
}

/// One way of a link.
struct Direction {
    link: Link,
    busy_until: Mutex<Instant>,
}

impl Direction {
    fn new(link: Link) -> Arc<Self> {
        Arc::new(Self {
            link,
            busy_until: Mutex::new(Instant::now()),
        })
    }

    /// Waits until the link has taken the bytes, and returns when they arrive.
    fn send(&self, bytes: usize) -> Instant {
        if let Some(rate) = self.link.bits_per_second {
            let mut busy_until = self.busy_until.lock().expect("no holder panics");
            let sent =
                Instant::now().max(*busy_until) + Duration::from_secs(8 * bytes as u64) / rate;
            *busy_until = sent;
            drop(busy_until);
            sleep_until(sent);
        }
        Instant::now() + self.link.round_trip / 2
    }
}

fn sleep_until(due: Instant) {
    std::thread::sleep(due.saturating_duration_since(Instant::now()));
}

/// Returns the port that leads to `target`. It lasts as long as the process.
pub fn start(target: u16, link: Link) -> std::io::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    let up = Direction::new(link);
    let down = Direction::new(link);
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let both_ways = |far: TcpStream| {
                carry(near.try_clone()?, far.try_clone()?, up.clone())?;
                carry(far, near, down.clone())
            };
            let _the_client_will_say =
                TcpStream::connect(("127.0.0.1", target)).and_then(both_ways);
        }
    });
    Ok(port)
}

fn carry(mut from: TcpStream, mut to: TcpStream, direction: Arc<Direction>) -> std::io::Result<()> {
    to.set_nodelay(true)?;
    let (queue, queued) = mpsc::sync_channel::<(Instant, Vec<u8>)>(PIECES_IN_FLIGHT);
    std::thread::spawn(move || {
        let is_limited = direction.link.bits_per_second.is_some();
        let mut buffer = vec![0; if is_limited { TURN_BYTES } else { PIECE_BYTES }];
        while let Ok(read @ 1..) = from.read(&mut buffer)
            && queue
                .send((direction.send(read), buffer[..read].to_vec()))
                .is_ok()
        {}
    });
    std::thread::spawn(move || {
        let _ = queued.into_iter().try_for_each(|(due, bytes)| {
            sleep_until(due);
            to.write_all(&bytes)
        });
        let _ = to.shutdown(Shutdown::Write);
    });
    Ok(())
}

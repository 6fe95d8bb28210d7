//! A TCP relay on loopback that adds delay.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const PIECE_BYTES: usize = 256 << 10;
const PIECES_IN_FLIGHT: usize = 4096;

/// Returns the port that leads to `target`. It lasts as long as the process.
pub fn start(target: u16, round_trip: Duration) -> std::io::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let both_ways = |far: TcpStream| {
                carry(near.try_clone()?, far.try_clone()?, round_trip / 2).and(carry(
                    far,
                    near,
                    round_trip / 2,
                ))
            };
            let _the_client_will_say =
                TcpStream::connect(("127.0.0.1", target)).and_then(both_ways);
        }
    });
    Ok(port)
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> std::io::Result<()> {
    to.set_nodelay(true)?;
    let (queue, queued) = mpsc::sync_channel::<(Instant, Vec<u8>)>(PIECES_IN_FLIGHT);
    std::thread::spawn(move || {
        let mut buffer = vec![0; PIECE_BYTES];
        while let Ok(read @ 1..) = from.read(&mut buffer)
            && queue
                .send((Instant::now() + delay, buffer[..read].to_vec()))
                .is_ok()
        {}
    });
    std::thread::spawn(move || {
        let _ = queued.into_iter().try_for_each(|(due, bytes)| {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        let _ = to.shutdown(Shutdown::Write);
    });
    Ok(())
}

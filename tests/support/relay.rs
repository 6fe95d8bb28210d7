//! Links on loopback that can be cut. A cut link holds what is sent, as a network that drops
//! packets does.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};

#[derive(Clone, Default)]
pub struct Links(Arc<(Mutex<BTreeSet<String>>, Condvar)>);

impl Links {
    /// Returns an address that leads to `target`.
    pub fn to(&self, target: &str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let links = self.clone();
        let own = address.clone();
        let target = target.to_owned();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let links = links.clone();
                let own = own.clone();
                let target = target.clone();
                std::thread::spawn(move || links.connect(&own, &near, &target));
            }
        });
        address
    }

    pub fn cut(&self, addresses: &[String]) {
        self.0.0.lock().unwrap().extend(addresses.iter().cloned());
    }

    pub fn mend(&self) {
        self.0.0.lock().unwrap().clear();
        self.0.1.notify_all();
    }

    /// A member of etcd names its own address when it calls another, so cutting that address cuts
    /// its calls too.
    fn connect(&self, own: &str, near: &TcpStream, target: &str) -> std::io::Result<()> {
        let far = TcpStream::connect(target)?;
        let mut first = [0; 2048];
        let length = near.peek(&mut first)?;
        let first = String::from_utf8_lossy(&first[..length]).to_lowercase();
        let caller = first
            .lines()
            .find_map(|line| line.strip_prefix("x-peerurls: http://"))
            .unwrap_or(own);
        std::thread::scope(|scope| {
            scope.spawn(|| self.carry([own, caller], near, &far));
            self.carry([own, caller], &far, near);
        });
        Ok(())
    }

    fn carry(&self, ends: [&str; 2], mut from: &TcpStream, mut to: &TcpStream) {
        let mut piece = vec![0; 64 << 10];
        let _ = to.set_nodelay(true);
        loop {
            let length = from.read(&mut piece).unwrap_or(0);
            drop(self.0.1.wait_while(self.0.0.lock().unwrap(), |cut| {
                ends.iter().any(|end| cut.contains(*end))
            }));
            if length == 0 || to.write_all(&piece[..length]).is_err() {
                let _ = to.shutdown(Shutdown::Both);
                return;
            }
        }
    }
}

//! A registry that is not on this machine, as a proxy on loopback makes ours seem.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

pub struct Link {
    pub name: &'static str,
    /// The name under which images come through it.
    pub registry: &'static str,
    pub address: &'static str,
    latency: Duration,
    bytes_per_second: f64,
}

pub static LINKS: [Link; 2] = [
    Link {
        name: "20 ms and 1 Gbit/s",
        registry: "near.test",
        address: "127.0.0.1:5001",
        latency: Duration::from_millis(20),
        bytes_per_second: 125e6,
    },
    Link {
        name: "80 ms and 30 MB/s",
        registry: "far.test",
        address: "127.0.0.1:5002",
        latency: Duration::from_millis(80),
        bytes_per_second: 30e6,
    },
];

/// How far back a transfer may be dated, so that a sleep which ends late costs no bandwidth.
const SLACK: Duration = Duration::from_millis(5);

impl Link {
    /// Serves until the program ends. It knows no HTTP, so ranges and kept connections pass as
    /// they are. A pull's requests have no bodies, and so each is one read.
    pub fn open(&'static self, upstream: &'static str) {
        let listener = TcpListener::bind(self.address).unwrap();
        let free_at = Arc::new(Mutex::new(Instant::now()));
        spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, free_at) = (TcpStream::connect(upstream).unwrap(), free_at.clone());
                relay(&client, &server, |_| self.latency);
                relay(&server, &client, move |bytes| self.book(&free_at, bytes));
            }
        });
    }

    /// Gives these bytes their turn on the wire, which all connections share. Returns the wait.
    fn book(&self, free_at: &Mutex<Instant>, bytes: usize) -> Duration {
        let (mut free_at, now) = (free_at.lock().unwrap(), Instant::now());
        let duration = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *free_at = (*free_at).max(now - SLACK) + duration;
        free_at.saturating_duration_since(now)
    }
}

/// Copies on a thread of its own, and holds each read back for as long as `delay` says.
fn relay(from: &TcpStream, to: &TcpStream, delay: impl Fn(usize) -> Duration + Send + 'static) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    spawn(move || {
        let mut buffer = vec![0; 128 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            sleep(delay(length));
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfers_queue_for_the_one_wire() {
        let start = Instant::now() + Duration::from_secs(3600);
        let free_at = Mutex::new(start);
        LINKS[1].book(&free_at, 30_000_000);
        LINKS[1].book(&free_at, 15_000_000);
        assert_eq!(*free_at.lock().unwrap() - start, Duration::from_millis(1500));
    }
}

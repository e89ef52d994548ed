//! Does, inside a test's container, the few things that busybox cannot.
#![allow(unsafe_code)]

use std::io::Write;

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let numbers = || {
        args[1..].iter().map(|arg| arg.parse::<libc::c_long>().unwrap()).chain(std::iter::repeat(0))
    };
    match args.first().map(String::as_str) {
        // Prints the call's errno, or 0.
        Some("syscall") => {
            let n: Vec<_> = numbers().take(5).collect();
            // SAFETY: tests pass no pointers but null, so the call touches no memory of ours.
            let result = unsafe { libc::syscall(n[0], n[1], n[2], n[3], n[4]) };
            println!(
                "{}",
                if result < 0 {
                    std::io::Error::last_os_error().raw_os_error().unwrap()
                } else {
                    0
                }
            );
        }
        // Prints the flags of the newest seccomp filter of the process with this pid.
        Some("seccomp-flags") => {
            const PTRACE_SECCOMP_GET_METADATA: libc::c_long = 0x420d;
            let (pid, mut metadata) = (numbers().next().unwrap(), [0u64; 2]);
            // SAFETY: only the last call is given a pointer, along with the size of what it points to.
            let result = unsafe {
                libc::syscall(libc::SYS_ptrace, libc::PTRACE_ATTACH, pid, 0usize, 0usize);
                libc::syscall(libc::SYS_wait4, pid, 0usize, libc::__WALL, 0usize);
                let size = size_of_val(&metadata);
                libc::syscall(
                    libc::SYS_ptrace,
                    PTRACE_SECCOMP_GET_METADATA,
                    pid,
                    size,
                    &raw mut metadata,
                )
            };
            assert!(result > 0, "{}", std::io::Error::last_os_error());
            println!("{}", metadata[1]);
        }
        // Touches this many MiB, and keeps them for that many seconds.
        Some("eat") => {
            let n: Vec<_> = numbers().take(2).collect();
            let memory = std::hint::black_box(vec![1u8; (n[0] as usize) << 20]);
            println!("ate {}", memory.len() >> 20);
            std::thread::sleep(std::time::Duration::from_secs(n[1] as u64));
        }
        // Echoes every connection to this address.
        Some("echo") => {
            let listener = std::net::TcpListener::bind(&args[1]).unwrap();
            println!("listening");
            for stream in listener.incoming().flatten() {
                std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
            }
        }
        // Prints this many numbered lines of 100 bytes.
        Some("lines") => {
            let mut out = std::io::BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
            (0..numbers().next().unwrap()).for_each(|line| writeln!(out, "{line:099}").unwrap());
        }
        _ => println!("Effective uid: {}", rustix::process::geteuid().as_raw()),
    }
}

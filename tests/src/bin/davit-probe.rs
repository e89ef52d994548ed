//! Does, inside a test's container, the few things that busybox cannot.
#![allow(unsafe_code)]

use std::io::{BufRead, Write};
use std::os::unix::process::CommandExt;

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let numbers = || {
        args[1..].iter().map(|arg| arg.parse::<libc::c_long>().unwrap()).chain(std::iter::repeat(0))
    };
    match args.first().map(String::as_str) {
        // Prints the call's errno, or 0.
        Some("syscall") => {
            // All six arguments, or the kernel would judge whatever a register last held.
            let n: Vec<_> = numbers().take(7).collect();
            // SAFETY: tests pass no pointers but null, so the call touches no memory of ours.
            let result = unsafe { libc::syscall(n[0], n[1], n[2], n[3], n[4], n[5], n[6]) };
            println!("{}", errno(result));
        }
        // Runs a program under a seccomp filter that gives the call with this number that verdict.
        Some("filtered") => {
            let n: Vec<_> = numbers().take(2).map(|number| number as u32).collect();
            let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
            load_filter(&[
                step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
                step(libc::BPF_JMP | libc::BPF_JEQ, 1, n[0]),
                step(libc::BPF_RET, 0, n[1]),
                step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
            ]);
            panic!("{}", std::process::Command::new(&args[3]).args(&args[4..]).exec());
        }
        // Takes on the seccomp filters of the process with this pid, and prints the errno of `getppid`.
        Some("getppid-as") => {
            let filters = filters_of(numbers().next().unwrap());
            filters.iter().for_each(|filter| load_filter(filter));
            // SAFETY: it takes no arguments.
            println!("{}", errno(unsafe { libc::syscall(libc::SYS_getppid) }));
        }
        // Prints the flags of the newest seccomp filter of the process with this pid.
        Some("seccomp-flags") => {
            const PTRACE_SECCOMP_GET_METADATA: libc::c_long = 0x420d;
            let (pid, mut metadata) = (numbers().next().unwrap(), [0u64; 2]);
            attach(pid);
            // SAFETY: the pointer comes with the size of what it points to.
            let result = unsafe {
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
        // Takes every pid that it can get, and each that comes free.
        Some("hoard") => loop {
            let idle = || std::thread::sleep(std::time::Duration::MAX);
            while std::thread::Builder::new().stack_size(64 << 10).spawn(idle).is_ok() {}
            println!("no more");
            std::thread::sleep(std::time::Duration::from_millis(20));
        },
        // Echoes every connection to this address.
        Some("echo") => {
            let listener = std::net::TcpListener::bind(&args[1]).unwrap();
            println!("listening");
            for stream in listener.incoming().flatten() {
                std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
            }
        }
        // Works out the length of every Collatz sequence up to this number, and then serves them at
        // that address.
        Some("warm") => serve(&collatz_lengths(args[1].parse().unwrap()), &args[2]),
        // Sends a message to `$NOTIFY_SOCKET`.
        Some("notify") => {
            let socket = std::os::unix::net::UnixDatagram::unbound().unwrap();
            socket.send_to(args[1].as_bytes(), std::env::var("NOTIFY_SOCKET").unwrap()).unwrap();
        }
        // Prints this many numbered lines of 100 bytes.
        Some("lines") => {
            let mut out = std::io::BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
            (0..numbers().next().unwrap()).for_each(|line| writeln!(out, "{line:099}").unwrap());
        }
        _ => println!("Effective uid: {}", rustix::process::geteuid().as_raw()),
    }
}

fn collatz_lengths(count: u64) -> Vec<u32> {
    let length = |mut number: u64| {
        let mut steps = 0;
        while number > 1 {
            number = if number.is_multiple_of(2) { number / 2 } else { 3 * number + 1 };
            steps += 1;
        }
        steps
    };
    (0..count).map(length).collect()
}

/// Answers each line that holds a number with the table's entry, and how many it has been asked for.
fn serve(table: &[u32], address: &str) {
    let (listener, mut asked) = (std::net::TcpListener::bind(address).unwrap(), 0);
    println!("listening");
    for stream in listener.incoming().flatten() {
        for line in std::io::BufReader::new(&stream).lines().map_while(Result::ok) {
            asked += 1;
            println!("question {asked}");
            let answer = format!("{} {asked}\n", table[line.parse::<usize>().unwrap()]);
            let _ = (&stream).write_all(answer.as_bytes());
        }
    }
}

fn errno(result: libc::c_long) -> i32 {
    if result < 0 { std::io::Error::last_os_error().raw_os_error().unwrap() } else { 0 }
}

/// Becomes the tracer of a process, and holds it still until we exit.
fn attach(pid: libc::c_long) {
    // SAFETY: none of the calls is given a pointer.
    unsafe {
        assert_eq!(
            errno(libc::syscall(libc::SYS_ptrace, libc::PTRACE_SEIZE, pid, 0usize, 0usize)),
            0
        );
        libc::syscall(libc::SYS_ptrace, libc::PTRACE_INTERRUPT, pid, 0usize, 0usize);
        libc::syscall(libc::SYS_wait4, pid, 0usize, libc::__WALL, 0usize);
    }
}

/// A process's seccomp filters, the oldest first.
fn filters_of(pid: libc::c_long) -> Vec<Vec<libc::sock_filter>> {
    const PTRACE_SECCOMP_GET_FILTER: libc::c_long = 0x420c;
    attach(pid);
    let filter = |index: usize| {
        let mut filter =
            vec![libc::sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; libc::BPF_MAXINSNS as usize];
        // SAFETY: there is room for the longest filter that the kernel accepts.
        let length = unsafe {
            libc::syscall(
                libc::SYS_ptrace,
                PTRACE_SECCOMP_GET_FILTER,
                pid,
                index,
                filter.as_mut_ptr(),
            )
        };
        filter.truncate(length.try_into().ok()?);
        Some(filter)
    };
    (0..).map_while(filter).collect()
}

fn load_filter(filter: &[libc::sock_filter]) {
    let header = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads the header, and the `len` instructions that it points to.
    let result = unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0usize, &raw const header)
    };
    assert_eq!(errno(result), 0);
}

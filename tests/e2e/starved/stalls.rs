//! Every file that davit writes, stalled in turn as it is opened. The files are learnt from the
//! kernel, so a new one is tested unasked.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyEvent, FanotifyResponse, InitFlags, MarkFlags, MaskFlags,
    Response,
};

use super::life::{Baseline, CALLS, Life};
use crate::prelude::*;
use crate::reliability::{live, look_around};

/// Decides when each opening of a file in the node's mount namespace goes ahead.
struct Gate {
    group: Fanotify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    written: BTreeSet<String>,
    /// What the threads that serve have opened, to write or to read.
    by_a_server: BTreeSet<String>,
    to_stall: Option<String>,
    stalled: Option<FanotifyEvent>,
}

impl Gate {
    fn install() -> Arc<Self> {
        let flags =
            InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_REPORT_TID | InitFlags::FAN_CLOEXEC;
        let group = Fanotify::init(
            flags,
            EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC | EventFFlags::O_NONBLOCK,
        );
        let group = group.expect("this needs a kernel with CONFIG_FANOTIFY_ACCESS_PERMISSIONS");
        let gate = Arc::new(Self { group, state: Mutex::default() });
        let own = gate.clone();
        std::thread::spawn(move || {
            loop {
                own.group.read_events().into_iter().flatten().for_each(|event| own.decide(event));
            }
        });
        // These are the node's own copies of the mounts, so nothing outside it is held up.
        for mount in [scratch(), "/run".into(), "/sys/fs/cgroup".into()] {
            let flags = MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_MOUNT;
            let events = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_ONDIR;
            gate.group.mark(flags, events, rustix::fs::CWD, Some(&mount)).unwrap();
        }
        gate
    }

    fn decide(&self, event: FanotifyEvent) {
        let about = |file| {
            std::fs::read_to_string(format!("/proc/{}/{file}", event.pid())).unwrap_or_default()
        };
        let path = std::fs::read_link(davit_linux::spawn::path_of(event.fd().unwrap())).unwrap();
        let (name, mut state) = (general_name(&path), self.state.lock().unwrap());
        if about("comm") == "serving\n" {
            state.by_a_server.insert(name.clone());
        }
        let places =
            [scratch().join("root"), scratch().join("logs"), "/run".into(), "/var/lib/cni".into()];
        if places.iter().any(|place| path.starts_with(place))
            && may_write(&about("syscall"))
            && !path.is_dir()
        {
            if state.to_stall.take_if(|wanted| *wanted == name).is_some() {
                return state.stalled = Some(event);
            }
            state.written.insert(name);
        }
        self.allow(&event);
    }

    fn allow(&self, event: &FanotifyEvent) {
        // It fails if the process has been killed meanwhile.
        let _ = self
            .group
            .write_response(FanotifyResponse::new(event.fd().unwrap(), Response::FAN_ALLOW));
    }
}

/// By the call that a thread is in. `openat2` keeps its flags out of sight.
fn may_write(call: &str) -> bool {
    let words: Vec<_> = call.split(' ').collect();
    let flags =
        |index: usize| i64::from_str_radix(words[index].trim_start_matches("0x"), 16).unwrap();
    match words[0].parse() {
        Ok(libc::SYS_openat) => flags(3) & i64::from(libc::O_ACCMODE) != 0,
        _ => true,
    }
}

/// The same in every life: without ids, counters and times, and for all the files of a layer.
fn general_name(path: &Path) -> String {
    let text = path.to_string_lossy();
    let text = text.split_once("/images/tmp/").map_or(&*text, |_| "a layer");
    let word = |word: &str| {
        let letters = word.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        let is_number =
            letters.chars().all(|c| c.is_ascii_hexdigit()) && letters.contains(char::is_numeric);
        if is_number { word.replacen(letters, "N", 1) } else { word.into() }
    };
    text.split_inclusive(|c: char| !c.is_ascii_alphanumeric()).map(word).collect()
}

async fn whole_life(node: &Node) {
    let mut life = Life::default();
    for call in CALLS {
        life.make(node, call).await.unwrap();
        life.settle(node, call).await;
    }
}

#[test]
fn any_file_can_stall_and_holds_up_only_the_call_that_writes_it() {
    story(async |node| {
        let baseline = Baseline::take(node).await;
        let threads = shell(&format!("cat /proc/{}/task/*/comm", node.daemon_pid()));
        assert_eq!(threads.matches("serving").count(), 2, "{threads}");
        let gate = Gate::install();
        let state = || gate.state.lock().unwrap();
        whole_life(node).await;
        look_around(node).await;
        baseline.assert_restored(node).await;
        let (written, by_a_server) = {
            let state = state();
            (state.written.clone(), state.by_a_server.clone())
        };
        assert_eq!(by_a_server, BTreeSet::new(), "opened by a thread that serves");
        assert!(written.len() >= 15, "{written:?}");

        let mut stalls = 0;
        for file in &written {
            eprintln!("stalling {file}");
            state().to_stall = Some(file.clone());
            let mut life = std::pin::pin!(whole_life(node));
            let is_over = tokio::select! {
                () = &mut life => true,
                () = until("the stall", async || state().stalled.is_some()) => false,
            };
            // Some are written only once, as a cache is, or after the call has been answered.
            state().to_stall = None;
            let stalled = state().stalled.take();
            if let Some(event) = stalled {
                stalls += 1;
                look_around(node).await;
                node.sh(&baseline.witness, "true").await;
                live(node, host_pod("bystander")).await;
                gate.allow(&event);
            }
            if !is_over {
                life.await;
            }
            baseline.assert_restored(node).await;
        }
        assert!(stalls >= 15, "only {stalls} of {written:?} were stalled");
    });
}

//! The harness's NRI plugin as a program. It ends with its connection.
//!
//! Usage: davit-nri-plugin SOCKET NN-NAME
//! As an installed plugin it takes no arguments. If it is then given a configuration, that is the
//! adjustment which it asks for in every container.
#![allow(unsafe_code)]

use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use davit_proto::nri::{ConfigureRequest, CreateContainerResponse};
use davit_tests::nri::{Plugin, Reply, adjustment};

fn main() {
    let (socket, name) = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [socket, name] => (UnixStream::connect(socket).unwrap(), name.clone()),
        // The daemon must go by the file's name, and not by this one.
        [] => (inherited(), "50-anonymous".into()),
        _ => panic!("usage: davit-nri-plugin SOCKET NN-NAME"),
    };
    let (plugin, config) = (Plugin::named(&name), Arc::new(OnceLock::new()));
    let noted = config.clone();
    plugin.on("Configure", move |call| {
        noted.set(call.request::<ConfigureRequest>().config).unwrap();
        Reply::Usual
    });
    plugin.on("CreateContainer", move |_| match config.wait().as_str() {
        "" => Reply::Usual,
        wishes => {
            let adjust = Some(adjustment(&wishes.parse().unwrap()));
            Reply::with(CreateContainerResponse { adjust, ..Default::default() })
        }
    });
    davit_tests::block_on(async {
        plugin.register(socket).await.unwrap();
        plugin.snapshot().await;
    });
    println!("{name} has joined");
    while !plugin.has_ended() {
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn inherited() -> UnixStream {
    let number = std::env::var("NRI_PLUGIN_SOCKET").unwrap().parse().unwrap();
    // SAFETY: the daemon hands this descriptor over, and nothing else here refers to it.
    unsafe { UnixStream::from_raw_fd(number) }
}

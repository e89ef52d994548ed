//! Fills a test cluster's registry, and prints each image's name and digest.
//!
//! Usage: davit-cluster-images ADDRESS NGINX_TAR [NAME=TAR,...]...
//! NGINX_TAR holds `/usr/sbin/nginx` and its libraries. Each further argument makes an image of
//! busybox with those archives on top.

use davit_tests::image::{Blob, Compression, Image, Layer, digest};
use davit_tests::process::on_path;
use davit_tests::registry::push;
use serde_json::json;

/// Each pod answers with its own name.
const NGINX_CONF: &str = r#"
daemon off;
error_log stderr;
pid /tmp/nginx.pid;
user www-data;
events {}
http { access_log off; server { listen 80; return 200 "$hostname\n"; } }
"#;

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [address, nginx_tar, others @ ..] = &args[..] else {
        panic!("usage: davit-cluster-images ADDRESS NGINX_TAR [NAME=TAR,...]...")
    };
    let busybox = Image::busybox().layer(Layer::default().probe());
    let marked = |text| busybox.clone().layer(Layer::default().file("mark", text));
    let curl = Layer::default().program(
        &on_path("curl").expect("curl is not installed"),
        "bin/curl",
        0o755,
    );
    let plugin =
        Layer::default().program(&davit_tests::nri::program(), "bin/davit-nri-plugin", 0o755);
    let fixtures = [
        ("library/nginx:latest", nginx(nginx_tar)),
        ("library/nginx:v1", nginx(nginx_tar)),
        ("library/pause:latest", busybox.clone().with("Cmd", json!(["/bin/sleep", "1000000"]))),
        ("private/app:v1", marked("private")),
        ("library/garbage:v1", marked("garbage")),
        ("library/curl:latest", busybox.clone().compressed_layer(curl, Compression::None)),
        ("library/nri-plugin:latest", busybox.clone().compressed_layer(plugin, Compression::None)),
        ("library/busybox:latest", busybox),
    ];
    // On busybox for its loader, which conda-forge's programs name although they need no library.
    let others = others.iter().map(|pair| {
        let (name, tars) = pair.split_once('=').expect("NAME=TAR,...");
        (name, tars.split_terminator(',').fold(Image::busybox(), with_archive))
    });
    for (name, image) in fixtures.into_iter().chain(others) {
        println!("{name} {}", davit_tests::block_on(push(address, name, &image)));
    }
}

fn nginx(tar: &str) -> Image {
    let files = Layer::default()
        .file("etc/nginx/nginx.conf", NGINX_CONF)
        .file("etc/passwd", "root:x:0:0::/:/bin/false\nwww-data:x:33:33::/:/bin/false\n")
        .file("etc/group", "root:x:0:\nwww-data:x:33:\n")
        .dir("var/lib/nginx", 0o755)
        .dir("tmp", 0o1777);
    let image = Image::default()
        .layer(files)
        .with("Cmd", json!(["/usr/sbin/nginx"]))
        .with("StopSignal", json!("SIGQUIT"));
    with_archive(image, tar)
}

/// Not compressed, since an emulated node inflates more slowly than it copies.
fn with_archive(mut image: Image, tar: &str) -> Image {
    let bytes = std::fs::read(tar).unwrap();
    image.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(digest(&bytes).into());
    image.layers.push(Blob { media_type: "application/vnd.oci.image.layer.v1.tar".into(), bytes });
    image
}

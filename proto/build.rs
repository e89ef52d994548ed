//! Generates the protocols' Rust code. `protox` parses the definitions, so no `protoc` is needed.

use tonic_prost_build::{Builder, FileDescriptorSet};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=admin.proto");
    println!("cargo::rerun-if-changed=containerd.proto");
    println!("cargo::rerun-if-changed=containers.proto");
    println!("cargo::rerun-if-changed=cri.proto");
    println!("cargo::rerun-if-changed=nri.proto");
    println!("cargo::rerun-if-changed=otlp.proto");
    println!("cargo::rerun-if-changed=shim.proto");
    println!("cargo::rerun-if-changed=task.proto");
    let files = protox::compile(
        ["cri.proto", "admin.proto", "containerd.proto", "containers.proto"],
        ["."],
    )?;
    // Ordered maps encode the same way each time, which keeps records and replies stable.
    with_go_json(tonic_prost_build::configure(), &files)
        .btree_map(".")
        .skip_debug([
            ".runtime.v1.AuthConfig",
            ".runtime.v1.KeyValue",
            ".davit.admin.v1.PullRequest",
        ])
        .build_server(false)
        .compile_fds(files.clone())?;
    // Apart from the clients, whose replies must not be held to the bounds of requests.
    let servers = std::path::Path::new(&std::env::var("OUT_DIR")?).join("servers");
    std::fs::create_dir_all(&servers)?;
    tonic_prost_build::configure()
        .build_client(false)
        .codec_path("crate::bounded::Codec")
        .extern_path(".runtime.v1", "crate::cri")
        .extern_path(".davit.admin.v1", "crate::admin")
        .out_dir(servers)
        .compile_fds(files)?;
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .skip_debug([".davit.shim.v1.Exec"])
        .compile_fds(protox::compile(["shim.proto", "task.proto", "otlp.proto"], ["."])?)?;
    let files = protox::compile(["nri.proto"], ["."])?;
    with_oci_json(tonic_prost_build::configure(), &files)
        .btree_map(".")
        .build_client(false)
        .build_server(false)
        .compile_fds(files)?;
    Ok(())
}

/// Lets those of NRI's messages that mirror a part of `config.json` be read from it and written to it.
fn with_oci_json(mut builder: Builder, files: &FileDescriptorSet) -> Builder {
    const MIRRORS: &str = "Mount Hooks Hook User POSIXRlimit LinuxNamespace LinuxDevice \
        LinuxDeviceCgroup LinuxNetDevice LinuxResources LinuxMemory LinuxCPU HugepageLimit \
        LinuxPids LinuxRdt LinuxSeccomp LinuxSyscall LinuxSeccompArg";
    const SERDE: &str = "#[derive(serde::Serialize, serde::Deserialize)]";
    for message in files.file.iter().flat_map(|file| &file.message_type) {
        let path = format!(".nri.pkg.api.v1alpha1.{}", message.name());
        if message.name().starts_with("Optional") {
            builder = builder.message_attribute(path, format!("{SERDE} #[serde(transparent)]"));
        } else if MIRRORS.split_whitespace().any(|name| name == message.name()) {
            let rules = format!("{SERDE} #[serde(default, rename_all = \"camelCase\")]");
            builder = builder.message_attribute(&path, rules);
            for field in &message.field {
                let rule = match (field.name(), field.r#type().as_str_name()) {
                    ("clos_id", _) => "rename = \"closID\"",
                    ("default_errno", _) => "rename = \"defaultErrnoRet\"",
                    // As Go leaves them out, and a runtime may read an empty list otherwise.
                    (_, "TYPE_STRING") => "skip_serializing_if = \"super::is_zero\"",
                    _ => continue,
                };
                let path = format!("{path}.{}", field.name());
                builder = builder.field_attribute(path, format!("#[serde({rule})]"));
            }
        }
    }
    builder
}

/// Lets the two configurations and a container's status, and all that they hold, be written as Go
/// writes them: under the protocol's own names, and without what is zero or empty.
fn with_go_json(mut builder: Builder, files: &FileDescriptorSet) -> Builder {
    let cri = files.file.iter().filter(|file| file.package() == "runtime.v1");
    let mut left: Vec<_> = cri.flat_map(|file| &file.message_type).collect();
    let mut wanted = vec!["PodSandboxConfig", "ContainerConfig", "ContainerStatus"];
    while let Some(name) = wanted.pop() {
        let Some(message) = left.extract_if(.., |one| one.name() == name).next() else { continue };
        builder =
            builder.message_attribute(format!(".runtime.v1.{name}"), "#[derive(serde::Serialize)]");
        for field in &message.field {
            let key = field.name();
            let mut rules = format!("rename = {key:?}, skip_serializing_if = \"super::is_zero\"");
            if field.r#type().as_str_name() == "TYPE_BYTES" {
                rules += ", serialize_with = \"super::as_text\"";
            }
            builder = builder
                .field_attribute(format!(".runtime.v1.{name}.{key}"), format!("#[serde({rules})]"));
            wanted.extend(field.type_name().strip_prefix(".runtime.v1."));
        }
    }
    builder
}

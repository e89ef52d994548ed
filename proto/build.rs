//! Generates the protocols' Rust code. `protox` parses the definitions, so no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=admin.proto");
    println!("cargo::rerun-if-changed=containerd.proto");
    println!("cargo::rerun-if-changed=cri.proto");
    println!("cargo::rerun-if-changed=shim.proto");
    // Ordered maps encode the same way each time, which keeps records and replies stable.
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug([
            ".runtime.v1.AuthConfig",
            ".runtime.v1.KeyValue",
            ".davit.admin.v1.PullRequest",
        ])
        .compile_fds(protox::compile(["cri.proto", "admin.proto", "containerd.proto"], ["."])?)?;
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .skip_debug([".davit.shim.v1.Exec"])
        .compile_fds(protox::compile(["shim.proto"], ["."])?)?;
    Ok(())
}

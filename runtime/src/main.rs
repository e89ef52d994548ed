//! `davit-runtime`: runs OCI bundles, with runc's command line.

fn main() -> std::process::ExitCode {
    davit_runtime::main()
}

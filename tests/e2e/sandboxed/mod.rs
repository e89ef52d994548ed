//! Pods under gVisor, and under another project's shim.

//! What the daemon, the shim and the runtime all ask of Linux. Each module owns one kernel
//! object or system file format, and none knows what a container is.

pub mod accounts;
pub mod cgroup;
pub mod clock;
pub mod error;
pub mod executable;
pub mod failure;
pub mod figures;
pub mod file;
pub mod heap;
pub mod job;
pub mod mount;
pub mod oom;
pub mod process;
pub mod quota;
pub mod resctrl;
pub mod selinux;
pub mod signal;
pub mod socket;
pub mod spawn;
pub mod sysctl;
pub mod systemd;

//! Where a pod's processes run. A [`Sandbox`] is a pod's, and each container is a [`Task`] in it.
//!
//! Cgroups, pids and the shim stay behind these types. There is one kind of sandbox, `native`.

mod native;
mod state;

pub use self::native::interfaces::Interface;
pub use self::native::sample::{CpuMeter, Pressure, Resource, Sample};
pub use self::native::series::{Disk, Reading, descriptors};
pub use self::native::{
    Finished, Launch, Placement, Programs, Sandbox, Sandboxes, Task, check_version,
};
pub use self::state::{Cause, Exit, Run, State, StoredState};

/// How the host knows a pod or a container. It is for showing to people and to monitoring.
pub struct Details {
    /// A container's first process, or a pod's shim.
    pub pid: Option<i32>,
    pub cgroup: String,
    pub directory: std::path::PathBuf,
}

//! System calls that are newer than the libseccomp we are linked with.
//!
//! libseccomp can place no rule for a name that it does not know, and a profile that allows or
//! denies such a call would be passed over in silence. So these are decided before its program.

use libseccomp::{ScmpArch, ScmpSyscall};

use super::bpf::{IF_EQUAL, JUMP, LOAD, LOAD_CONSTANT, instruction};

/// Set in the number of every x32 call, which shares x86-64's architecture token.
pub const X32_BIT: u32 = 0x4000_0000;

/// Since Linux 5.1 a new call has the same number on all the architectures that we know.
const FIRST_SHARED: u32 = 434;
const SHARED: &str = "pidfd_open clone3 close_range openat2 pidfd_getfd faccessat2 \
    process_madvise epoll_pwait2 mount_setattr quotactl_fd landlock_create_ruleset \
    landlock_add_rule landlock_restrict_self memfd_secret process_mrelease futex_waitv \
    set_mempolicy_home_node cachestat fchmodat2 map_shadow_stack futex_wake futex_wait \
    futex_requeue statmount listmount lsm_get_self_attr lsm_set_self_attr lsm_list_modules mseal \
    setxattrat getxattrat listxattrat removexattrat open_tree_attr file_getattr file_setattr listns";

/// A call that every libseccomp knows, under whose name another's conditions can be compiled.
pub const STAND_IN: &str = "pidfd_open";

/// The number of a call that libseccomp does not know, if we do.
pub fn number(name: &str, architecture: ScmpArch) -> Option<u32> {
    ScmpSyscall::from_name(name).is_err().then(|| listed(name, architecture))?
}

fn listed(name: &str, architecture: ScmpArch) -> Option<u32> {
    let number = match (name, architecture) {
        ("uretprobe", ScmpArch::X8664 | ScmpArch::X32) => 335,
        ("uprobe", ScmpArch::X8664 | ScmpArch::X32) => 336,
        ("riscv_hwprobe", ScmpArch::Riscv64) => 258,
        _ => (FIRST_SHARED..).zip(SHARED.split(' ')).find(|(_, known)| *known == name)?.0,
    };
    Some(if architecture == ScmpArch::X32 { number | X32_BIT } else { number })
}

/// Makes a program judge every call as it would [`STAND_IN`].
pub fn as_stand_in(program: Vec<u64>, architecture: ScmpArch) -> Vec<u64> {
    let number = listed(STAND_IN, architecture).unwrap_or(FIRST_SHARED);
    let (actual, pretended) =
        (instruction(LOAD, 0, 0, 0), instruction(LOAD_CONSTANT, 0, 0, number));
    program.into_iter().map(|step| if step == actual { pretended } else { step }).collect()
}

/// A prefix that hands each of one architecture's calls to its own program, and lets others pass.
pub fn dispatch(token: u32, calls: Vec<(u32, Vec<u64>)>) -> Vec<u64> {
    let only_if = |value, body: Vec<u64>| {
        let skip = u32::try_from(body.len()).unwrap_or(u32::MAX);
        [instruction(IF_EQUAL, 1, 0, value), instruction(JUMP, 0, 0, skip)].into_iter().chain(body)
    };
    if calls.is_empty() {
        return Vec::new();
    }
    let cases = calls.into_iter().flat_map(|(number, program)| only_if(number, program));
    let by_number = [instruction(LOAD, 0, 0, 0)].into_iter().chain(cases).collect();
    [instruction(LOAD, 0, 0, 4)].into_iter().chain(only_if(token, by_number)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_numbers_are_the_kernels() {
        let number = |name| listed(name, ScmpArch::native()).map(libc::c_long::from);
        assert_eq!(number(STAND_IN), Some(libc::SYS_pidfd_open));
        assert_eq!(number("futex_waitv"), Some(libc::SYS_futex_waitv));
        assert_eq!(number("mseal"), Some(libc::SYS_mseal));
        assert_eq!(listed("uretprobe", ScmpArch::Aarch64), None);
    }
}

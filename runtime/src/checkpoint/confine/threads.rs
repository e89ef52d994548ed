//! Who each thread is, and which limits it is under.

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Resource;
use rustix::thread::CapabilitySet;

use super::Confinement;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::image::{Images, Kind};
use crate::checkpoint::records::{Core, Credentials, Filter, Filters, Process, Rlimit, Thread};
use crate::init::labels;

const ZOMBIE: u32 = 2;

#[rustfmt::skip]
const RLIMITS: [Resource; 16] = {
    use Resource::*;
    [Cpu, Fsize, Data, Stack, Core, Rss, Nproc, Nofile, Memlock, As, Locks, Sigpending, Msgqueue,
     Nice, Rtprio, Rttime]
};

impl Confinement<'_> {
    pub(super) fn check_threads(&self, checkpoint: &Checkpoint) -> Result<()> {
        let images = &checkpoint.images;
        let filters = images.all::<Filters>("seccomp.img", Kind::Filters)?;
        let filters = filters.first().map_or(&[][..], |filters| &filters.each);
        checkpoint.processes.iter().try_for_each(|process| {
            self.check_process(images, process, filters)
                .with_context(|| format!("process {}", process.pid))
        })
    }

    fn check_process(&self, images: &Images, process: &Process, filters: &[Filter]) -> Result<()> {
        let core = |id| images.one::<Core>(&format!("core-{id}.img"), Kind::Core);
        let Core { task, thread } = core(&process.pid)?;
        let task = task.context("its image is incomplete")?;
        if task.state == ZOMBIE {
            return Ok(());
        }
        ensure!(task.seccomp_mode.or(task.seccomp_filter).is_none(), "its image has an old format");
        self.check_rlimits(&task.rlimits.unwrap_or_default().each)?;

        let others = process.threads.iter().filter(|id| **id != process.pid);
        let threads = std::iter::once(Ok(thread)).chain(others.map(|id| Ok(core(id)?.thread)));
        let threads: Option<Vec<Thread>> = threads.collect::<Result<_>>()?;
        let threads = threads.context("a thread's image is incomplete")?;
        for thread in &threads {
            self.check_credentials(thread.credentials.as_ref().context("a thread has no ids")?)?;
            self.check_scheduling(thread)?;
        }
        self.check_seccomp(&threads, filters)
    }

    pub(super) fn check_credentials(&self, has: &Credentials) -> Result<()> {
        self.check_ids(has)?;
        self.check_capabilities(has)?;
        ensure!(
            has.no_new_privs == 1 || !self.process.no_new_privileges,
            "it lacks no_new_privs, which config.json asks for"
        );
        self.check_label(has)
    }

    fn check_ids(&self, has: &Credentials) -> Result<()> {
        let process = self.process;
        for uid in [has.uid, has.euid, has.suid, has.fsuid] {
            ensure!(
                uid == process.uid || self.reachable.contains(CapabilitySet::SETUID),
                "it has uid {uid}, which config.json's user {} cannot take",
                process.uid
            );
        }
        for gid in [has.gid, has.egid, has.sgid, has.fsgid].iter().chain(&has.groups) {
            let given = *gid == process.gid || process.groups.contains(gid);
            ensure!(
                given || self.reachable.contains(CapabilitySet::SETGID),
                "it has gid {gid}, which config.json does not give it"
            );
        }
        Ok(())
    }

    fn check_capabilities(&self, has: &Credentials) -> Result<()> {
        let given = &self.process.capabilities;
        for (set, words, allowed) in [
            ("permitted", &has.permitted, self.reachable),
            ("effective", &has.effective, self.reachable),
            ("ambient", &has.ambient, self.reachable),
            ("inheritable", &has.inheritable, self.reachable | given.inheritable),
            ("bounding", &has.bounding, given.bounding),
        ] {
            let [low, high] = words[..] else { bail!("its {set} capabilities are malformed") };
            let beyond = (u64::from(high) << 32 | u64::from(low)) & !allowed.bits();
            let name = CapabilitySet::from_bits_retain(beyond).iter_names().next();
            let name =
                name.map_or("an unknown capability".into(), |(name, _)| format!("CAP_{name}"));
            ensure!(beyond == 0, "its {set} set has {name}, which config.json does not grant");
        }
        Ok(())
    }

    /// CRIU is told config.json's label, which for SELinux differs from one pod to the next.
    fn check_label(&self, has: &Credentials) -> Result<()> {
        ensure!(has.socket_label.is_none(), "it has a label for its sockets");
        if self.process.selinux_label.is_some() {
            return Ok(());
        }
        let wanted =
            self.process.apparmor_profile.as_deref().filter(|_| labels::apparmor_enabled());
        let [label, wanted] =
            [has.label.as_deref(), wanted].map(|name| name.unwrap_or("unconfined"));
        ensure!(
            label == wanted,
            "its security label is {label:?}, and config.json's is {wanted:?}"
        );
        Ok(())
    }

    /// Filters only ever add up, so one that is config.json's is enough. Threads that had the same
    /// filters get them from the first. If one of them had any of its own by then, that would fail in
    /// silence.
    fn check_seccomp(&self, threads: &[Thread], filters: &[Filter]) -> Result<()> {
        let Some(wanted) = self.filter else { return Ok(()) };
        let wanted: Vec<u8> = wanted.program.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let at = |index: Option<u32>| filters.get(usize::try_from(index?).ok()?);
        let chain = |thread: &Thread| {
            let filtered = thread.seccomp_mode == libc::SECCOMP_MODE_FILTER;
            let last = at(thread.seccomp_filter).filter(|_| filtered);
            std::iter::successors(last, |filter| at(filter.previous)).take(filters.len())
        };
        let is_wanted = |filter: &Filter| filter.program == wanted;
        let spreads = |filter: &Filter| filter.flags & libc::SECCOMP_FILTER_FLAG_TSYNC != 0;
        let from_first = threads.split_first().is_some_and(|(first, others)| {
            chain(first).any(|filter| is_wanted(filter) && spreads(filter))
                && others.iter().all(|thread| thread.seccomp_mode == 0)
        });
        let has_own = |thread| chain(thread).any(is_wanted) && !chain(thread).any(spreads);
        ensure!(
            from_first || threads.iter().all(has_own),
            "it is not under the seccomp filter that config.json asks for"
        );
        Ok(())
    }

    /// Where config.json sets no limit, a container inherits the runtime's.
    fn check_rlimits(&self, limits: &[Rlimit]) -> Result<()> {
        ensure!(limits.len() >= RLIMITS.len(), "its image lacks some rlimits");
        for (resource, has) in RLIMITS.into_iter().zip(limits) {
            let given = self.process.rlimits.iter().rfind(|(which, _)| *which == resource);
            let limit =
                given.map_or_else(|| rustix::process::getrlimit(resource), |(_, limit)| *limit);
            let allowed = limit.maximum.unwrap_or(u64::MAX);
            ensure!(
                has.hard <= allowed || self.reachable.contains(CapabilitySet::SYS_RESOURCE),
                "its hard rlimit {resource:?} is {}, above the {allowed} that it may have",
                has.hard
            );
        }
        Ok(())
    }

    fn check_scheduling(&self, thread: &Thread) -> Result<()> {
        let given = self.process.scheduler.unwrap_or_default();
        let inherited = rustix::process::getpriority_process(None)?;
        ensure!(
            self.reachable.contains(CapabilitySet::SYS_NICE)
                || thread.priority <= given.priority && thread.nice >= given.nice.min(inherited),
            "it has a higher scheduling priority than config.json gives it"
        );
        Ok(())
    }
}

//! The text of `--help`.

use anyhow::{Context, Result};

struct Page {
    name: &'static str,
    usage: &'static str,
    summary: &'static str,
    options: &'static [&'static str],
    example: &'static str,
}

const GLOBAL: &str = "
   --root DIR            where state is kept (default: davit-runtime in /run, or for a user in $XDG_RUNTIME_DIR)
   --systemd-cgroup      have systemd make the cgroup; cgroupsPath is then slice:prefix:name
   --log FILE            write messages there instead of standard error
   --log-format FORMAT   text or json
   --criu PATH           the CRIU to run (default: criu on PATH)
   --debug               log more
   -h, --help            show help, also after a command
   -v, --version         show the version";

const BUNDLE: &str = "
   -b, --bundle DIR         the directory that holds config.json (default: this one)";

const CREATE: &str = "
   --no-pivot               use chroot, for a root on a ramdisk
   --no-new-keyring         keep the caller's session keyring";

const LAUNCH: &str = "
   --console-socket PATH    the Unix socket that receives the terminal
   --pidfd-socket PATH      the Unix socket that receives a pidfd of the process
   --pid-file FILE          write the process's pid there
   --preserve-fds N         pass on N descriptors after standard error";

const DETACH: &str = "
   -d, --detach             return once the process runs";

const EXEC: &str = "
   -p, --process FILE       take the whole process from this JSON file
   -t, --tty                give it a terminal
   --cwd DIR                its working directory
   -e, --env KEY=VALUE      add a variable
   -u, --user UID[:GID]     run as this user
   -g, --additional-gids N  add a group
   -c, --cap CAP_NAME       add a capability
   --no-new-privs           set no_new_privs
   --apparmor PROFILE       its AppArmor profile
   --process-label LABEL    its SELinux label
   --cgroup PATH            a cgroup beneath the container's
   --ignore-paused          allow a paused container";

const FORMAT: &str = "
   -f, --format FORMAT      table or json";

const UPDATE: &str = "
   -r, --resources FILE     OCI resources as JSON, or - for standard input
   --memory, --memory-swap, --memory-reservation SIZE     such as 64M, or -1 for no limit
   --cpu-quota, --cpu-period, --cpu-burst MICROSECONDS
   --cpu-share, --cpu-idle, --blkio-weight, --pids-limit NUMBER
   --cpuset-cpus, --cpuset-mems LIST
   --l3-cache-schema, --mem-bw-schema LINE                for its Intel RDT group";

const IMAGES: &str = "
   --image-path DIR         the directory of the images (default: ./checkpoint)
   --work-path DIR          the directory of CRIU's log (default: that of the images)
   --tcp-established        allow open TCP connections
   --tcp-close              allow them too, and restore them as closed
   --ext-unix-sk            allow Unix sockets whose peer is outside
   --shell-job              allow a session and a terminal from outside
   --file-locks             allow file locks
   --lazy-pages             move memory only when it is needed
   --auto-dedup             free the pages in images that are no longer needed
   --manage-cgroups-mode M  soft, or ignore to merge the cgroups beneath the container's
   --empty-ns network       leave out the network's devices, as is always done";

const CHECKPOINT: &str = "
   --leave-running          do not stop and delete the container
   --pre-dump               save only memory, and leave the container running
   --parent-path DIR        an earlier --pre-dump, relative to --image-path
   --tcp-skip-in-flight     pass over TCP connections that are not yet accepted
   --link-remap             allow open files whose name is gone while another remains
   --page-server HOST:PORT  send memory there, or with --lazy-pages serve it there
   --status-fd N            write a zero byte there once --lazy-pages is ready";

const RESTORE: &str = "
   --lsm-profile TYPE:NAME  the AppArmor profile or SELinux label, in place of config.json's
   --lsm-mount-context L    the SELinux label of mounts, in place of config.json's";

#[rustfmt::skip]
const PAGES: &[Page] = &[
    Page { name: "create", usage: "[OPTIONS] ID", summary: "create a container that waits for start",
        options: &[BUNDLE, LAUNCH, CREATE], example: "create --bundle /srv/web web" },
    Page { name: "start", usage: "ID", summary: "run the program of a created container",
        options: &[], example: "start web" },
    Page { name: "run", usage: "[OPTIONS] ID", summary: "create and run a container",
        options: &[BUNDLE, DETACH, "\n   --keep                   do not delete it when it exits", LAUNCH, CREATE],
        example: "run --bundle /srv/web web" },
    Page { name: "exec", usage: "[OPTIONS] ID [COMMAND...]", summary: "run a further process in a container",
        options: &[EXEC, DETACH, LAUNCH], example: "exec --tty web sh" },
    Page { name: "state", usage: "ID", summary: "print a container's state as JSON",
        options: &[], example: "state web" },
    Page { name: "kill", usage: "[OPTIONS] ID [SIGNAL]", summary: "send a signal, TERM unless another is named",
        options: &["\n   -a, --all                signal every process in the container"], example: "kill web KILL" },
    Page { name: "delete", usage: "[OPTIONS] ID", summary: "remove a stopped container",
        options: &["\n   -f, --force              kill it first if it runs"], example: "delete --force web" },
    Page { name: "list", usage: "[OPTIONS]", summary: "list the containers under --root",
        options: &[FORMAT, "\n   -q, --quiet              print only ids"], example: "list --format json" },
    Page { name: "ps", usage: "[OPTIONS] ID [PS OPTIONS...]", summary: "list a container's processes",
        options: &[FORMAT], example: "ps web -e -o pid,rss,args" },
    Page { name: "pause", usage: "ID", summary: "freeze a container's processes",
        options: &[], example: "pause web" },
    Page { name: "resume", usage: "ID", summary: "thaw a paused container",
        options: &[], example: "resume web" },
    Page { name: "update", usage: "[OPTIONS] ID", summary: "change a container's limits",
        options: &[UPDATE], example: "update --memory 64M web" },
    Page { name: "events", usage: "[OPTIONS] ID", summary: "print usage and OOM kills as lines of JSON",
        options: &["\n   --interval DURATION      between reports (default 5s)\n   --stats                  report once and exit"],
        example: "events --stats web" },
    Page { name: "spec", usage: "[OPTIONS]", summary: "write a config.json to start from",
        options: &[BUNDLE, "\n   --rootless               for a user who is not root"], example: "spec --bundle /srv/web" },
    Page { name: "features", usage: "", summary: "print what this runtime supports, as JSON",
        options: &[], example: "features" },
    Page { name: "checkpoint", usage: "[OPTIONS] ID", summary: "save a container's processes with CRIU",
        options: &[CHECKPOINT, IMAGES], example: "checkpoint --image-path /srv/saved web" },
    Page { name: "restore", usage: "[OPTIONS] ID", summary: "create a container, and resume a checkpoint in it",
        options: &[BUNDLE, DETACH, IMAGES, RESTORE, LAUNCH, CREATE],
        example: "restore --detach --bundle /srv/web --image-path /srv/saved web" },
];

pub fn overview() -> String {
    let commands: String =
        PAGES.iter().map(|page| format!("\n   {:12}{}", page.name, page.summary)).collect();
    let program = super::program_name();
    format!(
        "NAME:\n   {program} - an OCI runtime with runc's command line\n\n\
         USAGE:\n   {program} [GLOBAL OPTIONS] COMMAND [ARGUMENTS]\n\n\
         COMMANDS:{commands}\n\nGLOBAL OPTIONS:{GLOBAL}"
    )
}

pub fn command(name: &str) -> Result<String> {
    let page = PAGES
        .iter()
        .find(|page| page.name == name)
        .with_context(|| format!("No help topic for '{name}'"))?;
    let Page { usage, summary, options, example, .. } = page;
    let options = if options.is_empty() {
        String::new()
    } else {
        format!("\n\nOPTIONS:{}", options.concat())
    };
    let program = super::program_name();
    let example = format!("\n\nEXAMPLE:\n   {program} {example}");
    Ok(format!(
        "NAME:\n   {program} {name} - {summary}\n\nUSAGE:\n   {program} {name} {usage}{options}{example}"
    ))
}

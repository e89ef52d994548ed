# shellcheck shell=bash
# The user's settings, and what this host offers: its architecture, its tools, KVM.

PATH=$PATH:/usr/sbin:/sbin

# Gives a setting its default, and checks it against a pattern.
setting() {
    local name=$1 default=$2 pattern=$3 expected=$4
    export "$name=${!name:-$default}"
    [[ ${!name} =~ ^($pattern)$ ]] || die "$name is '${!name}'; it must be $expected"
}

setting VM_NAME davit '[a-z0-9][a-z0-9-]{0,62}' 'a host name in lower case, without dots'
setting VM_MEMORY 4096 '[1-9][0-9]*' 'a number of MiB'
setting VM_CPUS 2 '[1-9][0-9]*' 'a number'
setting VM_NUMA 1 '1|2' '1 or 2'
setting VM_KERNEL 6.12 '6\.12|6\.1' '6.12 or 6.1'
setting VM_ARCH "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')" 'amd64|arm64' 'amd64 or arm64'
setting VM_SELINUX '' '1?' 1
setting VM_ACCEL '' '(kvm|tcg)?' 'kvm or tcg'
setting VM_LINK '' '([1-9][0-9]*:[1-9][0-9]*)?' 'two UDP ports, as in 7001:7002'
setting VM_TIMEOUT 300 '[1-9][0-9]*' 'a number of seconds'

# Linux 6.12 double-faults at an emulated cmpxchg16b under QEMU 7.2, and an old CPU model is also
# much cheaper to emulate than "max".
case $VM_ARCH in
    amd64) cpu=x86_64 package=qemu-system-x86 board=q35 console=ttyS0 tcg_cpu=Nehalem,-cx16 ;;
    arm64) cpu=aarch64 package=qemu-system-arm board=virt console=ttyAMA0 tcg_cpu=cortex-a72 ;;
esac
qemu=qemu-system-$cpu

foreign=
if [[ $cpu != "$(uname -m)" ]]; then
    [[ $VM_ACCEL != kvm ]] || die "VM_ACCEL is kvm, which cannot run an $VM_ARCH guest on this host"
    foreign=yes VM_ACCEL=tcg
fi

# Takes PROGRAM:PACKAGE pairs, and names all that are missing.
require_tools() {
    local tool programs=() packages=()
    for tool; do
        type -P "${tool%:*}" >/dev/null || programs+=("${tool%:*}") packages+=("${tool#*:}")
    done
    ((${#programs[@]} == 0)) || die "missing ${programs[*]}: apt-get install ${packages[*]}"
}

require_boot_tools() {
    require_tools "$qemu:$package" qemu-img:qemu-utils ssh:openssh-client ss:iproute2
}

# Sets qemu_command to what every boot has in common: accelerator, image, kernel arguments.
base_command() {
    local accel=$1 image=$2 arguments=$3
    qemu_command=(
        "$qemu" -nodefaults -no-user-config -display none -no-reboot -machine "$board"
        -kernel "$image/kernel" -initrd "$image/initrd"
        -append "console=$console panic=-1 $arguments"
    )
    case $accel in
        kvm) qemu_command+=(-accel kvm -cpu host) ;;
        tcg) qemu_command+=(-accel "tcg,thread=$(tcg_threads)" -cpu "$tcg_cpu") ;;
    esac
}

# Before 8.1, one emulated CPU can run stale code that another has just patched. The kernel patches
# itself whenever a cgroup feature comes into use, and so dies with "Oops: int3" now and then.
tcg_threads() {
    local version
    version=$("${qemu_command[0]}" --version | awk 'NR == 1 { print $4 }')
    if printf '8.1\n%s\n' "$version" | sort --version-sort --check=quiet; then echo multi; else echo single; fi
}

# Prints kvm or tcg. Nested hosts can have a /dev/kvm that boots nothing, so it takes a trial. The
# answer holds until the host reboots.
accelerator() {
    local image=$1 answer
    answer=$cache/accelerator-$UID-$(</proc/sys/kernel/random/boot_id)
    if [[ ! -s $answer ]]; then
        if kvm_boots "$image"; then echo kvm; else echo tcg; fi >"$answer.$$"
        mv "$answer.$$" "$answer"
    fi
    cat "$answer"
}

kvm_boots() {
    [[ -w /dev/kvm ]] || return
    base_command kvm "$1" 'quiet trial=yes'
    [[ $(timeout --foreground --signal=KILL 5 "${qemu_command[@]}" -m 256 -serial stdio \
        </dev/null 2>&1) == *'trial boot worked'* ]]
}

# shellcheck shell=bash
# One machine's life: its disk, and the QEMU process that runs it.

machine=$cache/machines/$VM_NAME

# QEMU holds this lock for as long as it lives, so a stale pid is never mistaken for it.
has_stopped_within() {
    [[ ! -e $machine/lock ]] || flock --shared --wait "$1" "$machine/lock" true
}

is_running() {
    ! has_stopped_within 0
}

require_running() {
    is_running || die "$VM_NAME is not running: use 'vm up'"
}

up() {
    require_boot_tools
    if ! is_running; then
        [[ -e $machine/disk ]] || make_disk
        start_qemu
    fi
    await_guest
    connect
}

# The machine keeps the image it was made from, whatever is built later.
make_disk() {
    local image
    image=$(image)
    mkdir -p "$machine"
    ln -sfn "$image" "$machine/image"
    qemu-img create -q -f qcow2 -F raw -b "$image/disk" "$machine/disk"
}

start_qemu() {
    local accel=${VM_ACCEL:-$(accelerator "$machine/image")}
    local arguments=(
        "systemd.hostname=$VM_NAME" loglevel=4 systemd.show_status=error
        # Hardening and self-tests that are slow to emulate.
        mitigations=off norandmaps init_on_alloc=0 "audit=${VM_SELINUX:-0}" cryptomgr.notests
        # A starved emulator must not pass for a broken timer.
        no_timer_check tsc=reliable
    )
    [[ -z $VM_SELINUX ]] || arguments+=(security=selinux enforcing=1 audit_backlog_limit=8192)
    base_command "$accel" image "${arguments[*]}"
    qemu_command+=(
        -name "$VM_NAME" -m "$VM_MEMORY" -smp "$VM_CPUS" -device virtio-rng-pci
        -serial file:console.log -pidfile pid -daemonize
        # What the guest flushes reaches the host's page cache, which outlives a killed QEMU.
        -drive 'file=disk,format=qcow2,if=virtio,cache=unsafe,file.locking=off'
        -netdev 'user,id=user,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:0-:22'
        -device 'virtio-net-pci,netdev=user,romfile='
    )
    ((VM_NUMA == 1)) || split_memory
    [[ -z $VM_LINK ]] || add_link "${VM_LINK%:*}" "${VM_LINK#*:}"
    (
        cd "$machine" || exit
        flock --wait 1 9 || die "$VM_NAME is being started by someone else"
        "${qemu_command[@]}" || die "QEMU did not start"
    ) 9>"$machine/lock"
}

# Two NUMA nodes with half the memory each. QEMU shares the CPUs out.
split_memory() {
    local half=$((VM_MEMORY / 2))
    qemu_command+=(
        -object "memory-backend-ram,id=low,size=${half}M" -numa 'node,memdev=low'
        -object "memory-backend-ram,id=high,size=$((VM_MEMORY - half))M" -numa 'node,memdev=high'
    )
}

# A second NIC, whose frames go to another machine as datagrams. Either may start first, or reboot.
add_link() {
    local port=$1 peer=$2 mac
    printf -v mac '52:54:00:01:%02x:%02x' $((port >> 8)) $((port & 255))
    qemu_command+=(
        -netdev "socket,id=link,localaddr=127.0.0.1:$port,udp=127.0.0.1:$peer"
        -device "virtio-net-pci,netdev=link,mac=$mac,romfile="
    )
}

await_guest() {
    local deadline=$((SECONDS + VM_TIMEOUT))
    until grep -q 'the guest is ready' "$machine/console.log"; do
        ! has_stopped_within 0.2 || give_up "stopped while booting"
        ((SECONDS < deadline)) || give_up "did not boot within $VM_TIMEOUT s"
    done
}

give_up() {
    cut_power
    die_with_log "$VM_NAME $1" "$machine/console.log"
}

# A reboot ends QEMU, as a panic does.
reboot() {
    # The connection may drop before the command returns.
    guest_run systemctl start --no-block reboot.target </dev/null || (($? == 255))
    has_stopped_within "$VM_TIMEOUT" || give_up "did not shut down within $VM_TIMEOUT s"
    disconnect
    up
}

cut_power() {
    disconnect
    ! is_running || kill -KILL "$(<"$machine/pid")" || true
    has_stopped_within 30 || die "QEMU (pid $(<"$machine/pid")) could not be stopped"
}

# The console's log stays, for a look after a failure.
down() {
    cut_power
    rm -f "$machine"/{disk,image,pid,ssh_config}
}

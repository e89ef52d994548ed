# shellcheck shell=bash
# The way into a running machine: one shared ssh connection.

# Paths are relative to the machine's directory, because a socket's can be only 108 bytes long.
machine_ssh() {
    env --chdir="$machine" ssh -F ssh_config "$@"
}

connect() {
    ! machine_ssh -O check guest 2>/dev/null || return 0
    rm -f "$machine/control"
    cat >"$machine/ssh_config" <<END
HostName 127.0.0.1
Port $(ssh_port)
User root
IdentityFile image/key
IdentitiesOnly yes
HostKeyAlias guest
UserKnownHostsFile image/known_hosts
KexAlgorithms curve25519-sha256
BatchMode yes
ConnectTimeout $VM_TIMEOUT
ControlPath control
LogLevel ERROR
END
    # It stays behind, so it must not hold the caller's pipes.
    machine_ssh -M -N -f guest </dev/null &>"$machine/ssh.log" ||
        give_up "does not answer ssh: $(<"$machine/ssh.log")"
}

disconnect() {
    machine_ssh -O exit guest 2>/dev/null || true
}

# The host's kernel chose it, so no two machines race for one.
ssh_port() {
    ss --no-header --listening --tcp --numeric --processes |
        awk -v owner="pid=$(<"$machine/pid")," 'index($0, owner) { sub(/.*:/, "", $4); print $4 }'
}

# One argument is a line for the guest's shell. Several are a program and its exact arguments.
guest_run() {
    require_running
    (($# <= 1)) || set -- "$(printf '%q ' "$@")"
    machine_ssh -- guest "$@"
}

put() {
    local destination file members=()
    printf -v destination %q "$1"
    require_running
    for file in "${@:2}"; do
        [[ -e $file ]] || die "cannot copy $file: no such file"
        file=$(realpath --no-symlinks -- "$file")
        members+=(--directory="${file%/*}/" "./${file##*/}")
    done
    tar --create --dereference "${members[@]}" |
        guest_run "mkdir -p -- $destination && tar --extract --no-same-owner -m -C $destination"
}

tunnel() {
    [[ $1 == -[LR] ]] || die "tunnel takes -L or -R, not '$1'"
    require_running
    machine_ssh -O forward "$1" "$2" guest
}

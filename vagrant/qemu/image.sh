# shellcheck shell=bash
# The cache of guest images. An image is a directory: disk, kernel, initrd and ssh keys.

# Prints the directory of the image for these scripts and settings, building it if need be.
image() {
    local key directory
    key=$(cat "$here/provision.sh" "$here/qemu/build-image" "$here/qemu/init" \
        ${VM_SELINUX:+"$here/qemu/selinux.sh"} ${foreign:+"$here/qemu/foreign.sh"} | sha256sum)
    directory=$cache/images/$VM_ARCH-$VM_KERNEL-${VM_SELINUX:+selinux-}${key:0:12}
    mkdir -p "$directory"
    {
        flock 9
        [[ -e $directory/complete ]] || build_image "$directory"
    } 9>"$directory/lock"
    echo "$directory"
}

build_image() {
    local directory=$1 as_root=() emulator=
    require_tools debootstrap:debootstrap mkfs.ext4:e2fsprogs unshare:util-linux
    if ((EUID != 0)); then
        require_tools sudo:sudo
        as_root=(sudo '--preserve-env=http_proxy,https_proxy,no_proxy')
    fi
    [[ -z $foreign ]] || emulator=$("$here/../tests/get-emulator" "$cpu")
    echo "vm: building the guest's image, once; the log is $directory/build.log" >&2
    # Every mount and process of the build ends with these namespaces, however the build ends.
    "${as_root[@]}" unshare --mount --pid --mount-proc --kill-child \
        "$here/qemu/build-image" "$directory" "$VM_ARCH" "$VM_KERNEL" "$(debian_mirror)" "$VM_SELINUX" \
        "$emulator" </dev/null &>"$directory/build.log" ||
        die_with_log "the image could not be built" "$directory/build.log"
    sync "$directory"/*
    touch "$directory/complete"
}

#!/bin/bash
# Turns a plain Debian 12 into davit's test guest. Vagrant runs it in a live machine and the QEMU
# launcher in a chroot, so it only installs packages and writes files. They take effect at boot.
set -euo pipefail

packages=(
    # The system
    apparmor dbus kmod openssh-server procps systemd systemd-sysv
    # Pod networks
    conntrack containernetworking-plugins iproute2 iptables
    # A registry, and programs to put in its images
    apache2-utils busybox docker-registry nginx-light
    # Other runtimes, for RuntimeClass and for comparison
    crun runc
    # File systems with project quotas, and their own reports
    e2fsprogs quota xfsprogs
    # For containers without root, and to try the RPM
    rpm uidmap
)

install_packages() {
    apt-get update --error-on=any
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "${packages[@]}"
    # Tests start their own, on ports they choose.
    systemctl disable docker-registry.service nginx.service
}

prepare_for_pods() {
    printf '%s\n' overlay br_netfilter >/etc/modules-load.d/davit.conf
    printf '%s\n' 'net.ipv4.ip_forward = 1' 'net.ipv6.conf.all.forwarding = 1' \
        >/etc/sysctl.d/davit.conf
}

# Not in fstab: a test that wants swap runs `swapon /swapfile`.
make_swap_file() {
    [[ ! -e /swapfile ]] || return 0
    # Copying to a disk image turns zeros into holes, and swapon refuses a file with holes.
    (umask 077 && head --bytes=128M /dev/urandom >/swapfile)
    mkswap --quiet /swapfile
}

install_packages
prepare_for_pods
make_swap_file

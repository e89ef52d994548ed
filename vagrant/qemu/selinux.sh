# shellcheck shell=bash disable=SC2034,SC2154 # the variables are build-image's
# What build-image does besides, for a guest in which SELinux enforces.

# Debian 12's policy has no module for containers.
suite=trixie

add_policy() {
    in_guest env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        attr auditd policycoreutils selinux-policy-default selinux-utils
}

# A guest that had to label its own files would take minutes to boot.
label_files() {
    in_guest setfiles -F -c /etc/selinux/default/policy/"$(ls "$root/etc/selinux/default/policy")" \
        /etc/selinux/default/contexts/files/file_contexts /
}

# shellcheck shell=bash disable=SC2034,SC2154 # the variables are build-image's
# What build-image does besides, for a guest of another architecture than the host's.

# Sets enter to a command that runs another in a user namespace where the guest's programs are
# emulated. Every id there is the host's own. It ends with the build's PID namespace.
start_emulation() {
    local elf_machine holder magic mask
    printf '6.7\n%s\n' "$(uname -r)" | sort --version-sort --check=quiet ||
        { echo "an $arch guest needs Linux 6.7 on the host, for a private binfmt_misc" && exit 1; }
    case $arch in
        amd64) elf_machine='\x3e' ;;
        arm64) elf_machine='\xb7' ;;
    esac
    # A 64-bit ELF executable or shared object for that machine.
    magic='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00'$elf_machine'\x00'
    mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'

    read -r holder < <(exec unshare --user --mount sh -c 'echo $$ && exec sleep infinity')
    echo '0 0 4294967295' >"/proc/$holder/uid_map"
    echo '0 0 4294967295' >"/proc/$holder/gid_map"
    # With F the emulator is opened now, and so need not be in the guest's tree.
    # shellcheck disable=SC2016 # It is expanded inside.
    nsenter --target "$holder" --user --mount sh -c \
        'mount -t binfmt_misc guest "$1" && printf %s "$2" >"$1/register"' sh \
        /proc/sys/fs/binfmt_misc ":guest:M::$magic:$mask:$emulator:F"
    enter=(nsenter --target "$holder" --user unshare --mount)
}

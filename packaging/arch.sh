# shellcheck shell=bash disable=SC2034 # the variables are for whoever sources this
# What a build is for: the architecture in ARCH, which is this machine's by default, and its C library.

case $(uname -m) in
  x86_64) host_arch=amd64 ;;
  aarch64) host_arch=arm64 ;;
  *) host_arch=$(uname -m) ;;
esac

# Debian's name, the kernel's and RPM's, and conda's.
arch=${ARCH:-$host_arch}
case $arch in
  amd64) machine=x86_64 conda_platform=linux-64 ;;
  arm64) machine=aarch64 conda_platform=linux-aarch64 ;;
  *) echo "ARCH is '$arch'; it must be amd64 or arm64" >&2 && exit 1 ;;
esac
triple=$machine-unknown-linux-gnu

# What the names of gcc and binutils start with.
cross=
[[ $arch == "$host_arch" ]] || cross=$machine-linux-gnu-

# The oldest C library that the programs run on, unless PORTABLE is 0.
glibc_floor=2.28
case ${PORTABLE:-1} in
  0) portable= ;;
  1) portable=yes ;;
  *) echo "PORTABLE is '$PORTABLE'; it must be 0 or 1" >&2 && exit 1 ;;
esac

# Where the programs and the packages go. Those that cannot run here are kept apart.
bin=target/${cross:+$triple/}bin
packages=target/package${cross:+/$arch}

# What packaging/toolchain/install provides.
toolchain=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")/target/toolchain/$arch
sysroot=$toolchain/conda/$machine-conda-linux-gnu/sysroot

# shellcheck shell=bash
# Unpacks packages of a Debian release that this host does not run. apt gets lists and sources of
# its own, so that the host's stay as they are.

# The mirror that the host's apt uses, or else debootstrap's default.
debian_mirror() {
  # shellcheck disable=SC2016 # apt expands it
  apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' 2>/dev/null |
    awk '/^https?:/ && !found++; END { exit !found }' ||
    sed -n 's/^DEF_MIRROR="\(.*\)"$/\1/p' /usr/sbin/debootstrap
}

# Usage: unpack_debian DIRECTORY SUITE PACKAGE...
# With WITH_LIBRARIES=1 the libraries that they depend on come too, down to the loader.
# DEBIAN_ARCH names another architecture than the host's. DIRECTORY/PACKAGE.version gets the version
# of each package's source.
unpack_debian() (
  local into=$1 suite=$2 mirror options keys=/usr/share/keyrings/debian-archive-keyring.gpg
  shift 2
  mirror=$(debian_mirror) || true
  [[ $mirror && -e $keys ]] ||
    { echo "$1 comes from Debian: install debootstrap and debian-archive-keyring, which say where that is" >&2; exit 1; }
  mkdir -p "$into"
  work=$(mktemp -d "$into.XXXXXX")
  trap 'rm -r "$work"' EXIT
  mkdir -p "$work/lists/partial"
  cd "$work" || exit
  echo "deb [signed-by=$keys] $mirror $suite main" >sources.list
  options=(-qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$PWD/lists"
    -o "Dir::Cache=$PWD" -o Dir::State::status=/dev/null -o Acquire::Languages=none -o APT::Sandbox::User=root)
  [[ -z ${DEBIAN_ARCH:-} ]] || options+=(-o "APT::Architecture=$DEBIAN_ARCH" -o "APT::Architectures=$DEBIAN_ARCH")
  apt-get "${options[@]}" update --error-on=any
  local packages=("$@")
  if [[ ${WITH_LIBRARIES:-} ]]; then
    mapfile -t -O $# packages < <(apt-get "${options[@]}" --simulate --no-install-recommends install "$@" |
      awk '$1 == "Inst" && $2 ~ /^(lib|zlib)/ && $2 !~ /python/ { print $2 }')
  fi
  apt-get "${options[@]}" download "${packages[@]}"
  for package in *.deb; do
    dpkg-deb --extract "$package" "$into"
    # shellcheck disable=SC2016 # dpkg expands it
    dpkg-deb --show --showformat '${source:Version}\n' "$package" >"$into/${package%%_*}.version"
  done
) >&2

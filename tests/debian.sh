# shellcheck shell=bash
# Unpacks packages of a Debian release that this host does not run. apt gets lists and sources of
# its own, so that the host's stay as they are.

# Usage: unpack_debian DIRECTORY SUITE PACKAGE...
# With WITH_LIBRARIES=1 the libraries that they depend on come too, down to the loader.
unpack_debian() (
  local into=$1 suite=$2 mirror options work keys=/usr/share/keyrings/debian-archive-keyring.gpg
  shift 2
  # shellcheck disable=SC2016 # apt expands it
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | awk '/^https?:/ && !found++')
  [[ $mirror ]] || { echo "put $1 on PATH: this host has no Debian mirror to take it from" >&2; exit 1; }
  mkdir -p "$into"
  work=$(mktemp -d "$into.XXXXXX")
  trap 'rm -r "$work"' EXIT
  mkdir -p "$work/lists/partial"
  cd "$work" || exit
  echo "deb [signed-by=$keys] $mirror $suite main" >sources.list
  options=(-qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$PWD/lists"
    -o "Dir::Cache=$PWD" -o Dir::State::status=/dev/null -o Acquire::Languages=none -o APT::Sandbox::User=root)
  apt-get "${options[@]}" update --error-on=any
  local packages=("$@")
  if [[ ${WITH_LIBRARIES:-} ]]; then
    mapfile -t -O $# packages < <(apt-get "${options[@]}" --simulate --no-install-recommends install "$@" |
      awk '$1 == "Inst" && $2 ~ /^(lib|zlib)/ && $2 !~ /python/ { print $2 }')
  fi
  apt-get "${options[@]}" download "${packages[@]}"
  for package in *.deb; do dpkg-deb --extract "$package" "$into"; done
) >&2

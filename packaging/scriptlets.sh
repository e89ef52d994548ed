# shellcheck shell=sh
# What the scripts of the .deb and of the RPM share. Packing puts this in place of the line that
# sources it. It must hold no per cent sign, which rpmbuild would take for a macro.

# Not while the package goes into an image or a chroot.
systemd_runs() {
  [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]
}

# Has the system take up the package's files, at an install or an upgrade, before the daemon starts.
take_up_files() {
  [ -n "${DPKG_ROOT:-}" ] || davit-selinux || echo "davit's SELinux module was not loaded; run \`davit-selinux\` to try again" >&2
  ! systemd_runs || systemctl daemon-reload || true
}

# At a removal, once the daemon has stopped and while the package's files are still there.
unload_policy() {
  [ -n "${DPKG_ROOT:-}" ] || davit-selinux --remove || true
}

# The reverse of `take_up_files`, once the package's files are gone for good.
let_go_of_files() {
  ! systemd_runs || systemctl daemon-reload || true
}

# Says why, if so. A daemon that started beside containerd's pods could have CNI free their addresses.
must_stay_disabled() {
  [ -z "${DPKG_ROOT:-}" ] || return 1
  for task in /run/containerd/io.containerd.runtime.v2.task/k8s.io/* /run/k?s/containerd/io.containerd.runtime.v2.task/k8s.io/*; do
    [ -d "$task" ] || continue
    echo "davit stays disabled, since containerd has pods here; \`davit migrate\` shows how to move the node" >&2
    return 0
  done
  return 1
}

report_failed_start() {
  echo "davit did not start; \`davit doctor\` says why" >&2
}

report_running_pods() {
  if [ -n "$(davit --socket /run/davit/davit.sock pod ls --quiet 2>/dev/null)" ]; then
    echo "davit's pods keep running until the next boot, or until it is installed again" >&2
  fi
}

# Containers may still be running from it.
report_kept_root() {
  [ ! -d "${DPKG_ROOT:-}/var/lib/davit" ] || echo "/var/lib/davit is kept; delete it once no pod runs" >&2
}

# shellcheck shell=bash
# What the tests of the packages share, inside a guest.
set -Eeuo pipefail
shopt -s inherit_errexit
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; journalctl --no-pager -n 20 -u davit' ERR

step() {
  echo "== $*, at $SECONDS s"
}

fails() {
  ! "$@"
}

eventually() {
  timeout 120 bash -c "until $1; do sleep 0.2; done" 2>/dev/null
}

# The guest reaches no registry, so its own busybox becomes an image.
load_busybox() {
  local dir
  dir=$(mktemp -d)
  mkdir -p "$dir/root/bin"
  ldd /bin/busybox | grep -o '/[^ ]*' | xargs cp --parents --dereference -t "$dir/root" /bin/busybox
  chroot "$dir/root" /bin/busybox --install -s /bin
  tar -C "$dir/root" -cf "$dir/layer.tar" .
  echo "{\"rootfs\": {\"diff_ids\": [\"sha256:$(sha256sum <"$dir/layer.tar" | cut -c -64)\"]}}" >"$dir/config.json"
  echo '[{"Config": "config.json", "RepoTags": ["busybox:latest"], "Layers": ["layer.tar"]}]' >"$dir/manifest.json"
  davit image load "$dir"
}

# Each job is a make target that runs the same way on a workstation.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    strategy:
      fail-fast: false
      matrix:
        target: [lint, audit, demo, test]
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds the last release from the history.
          fetch-depth: 0
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - name: Install micromamba, which fetches Kubernetes, cargo-deny and actionlint
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /home/runner/.local/bin/micromamba
      - name: Prepare for the Debian guest
        if: matrix.target == 'test'
        run: |
          sudo apt-get update
          sudo apt-get install --yes debian-archive-keyring
          sudo chmod a+rw /dev/kvm
      - run: make ${{ matrix.target }}

  package:
    runs-on: ubuntu-24.04
    # The packages then need no newer C library than Debian 12's.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: make package
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/package/davit*
          if-no-files-found: error

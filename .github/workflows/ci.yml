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

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  check:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        target: [lint, audit, demo, test, test-arm64, test-oldest, test-quotas]
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds the last release from the history.
          fetch-depth: 0
      - uses: ./.github/actions/prepare
      - run: make ${{ matrix.target }}

  package:
    name: Packages for ${{ matrix.arch }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        arch: [amd64, arm64]
        include:
          - arch: amd64
            directory: target/package
          - arch: arm64
            directory: target/package/arm64
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: make package
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.arch }}
          path: |
            ${{ matrix.directory }}/davit*
            ${{ matrix.directory }}/SHA256SUMS
          if-no-files-found: error
      - run: make test-package
      - run: make test-reproducible
        if: github.ref_type == 'tag'

  release:
    if: github.ref_type == 'tag'
    needs: [check, package]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: packages-*
          path: target/built
      - run: packaging/gather "$GITHUB_REF_NAME" target/release-files target/built/packages-{amd64,arm64}
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          options=(--verify-tag --generate-notes --title "davit ${GITHUB_REF_NAME#v}")
          [[ $GITHUB_REF_NAME != *-* ]] || options+=(--prerelease)
          gh release create "$GITHUB_REF_NAME" "${options[@]}" target/release-files/*

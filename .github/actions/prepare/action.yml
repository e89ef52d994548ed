name: Prepare the runner
description: Installs Rust and micromamba. The make targets install the rest.
runs:
  using: composite
  steps:
    - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      shell: bash
    - name: Install micromamba, which fetches glibc 2.28, Kubernetes and the checkers
      uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
        micromamba-binary-path: /home/runner/.local/bin/micromamba
    - name: Let the guests use KVM
      run: sudo chmod a+rw /dev/kvm
      shell: bash

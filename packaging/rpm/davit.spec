# Packs a finished tree. packaging/package defines the macros that start with davit_.

# The programs stay byte for byte those of the other packages.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

# Nothing tells of the build's time or machine.
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
%global source_date_epoch_from_changelog 0
%global _buildhost localhost

# SHA-256, without which a node in FIPS mode refuses the package.
%global _binary_filedigest_algorithm 8

Name: davit
Version: %{davit_version}
Release: 1
Summary: Container runtime for Kubernetes
License: %{davit_licences}
Packager: %{davit_packager}
# rpmbuild reads from the programs which libraries they need.
Requires: (container-selinux if selinux-policy-base)
Recommends: ca-certificates, iptables, kubernetes-cni
Suggests: cri-tools, criu >= 4.1

%description
A CRI daemon, one shim per pod, and an OCI runtime with runc's command line.
Together they take the place of containerd and runc on a node.
It needs Linux 6.1 or newer, with cgroup v2.

%install
mkdir -p '%{buildroot}'
cp -a '%{davit_tree}/.' '%{buildroot}'

%post -f %{davit_scripts}/post

%preun -f %{davit_scripts}/preun

%postun -f %{davit_scripts}/postun

%files
%dir /etc/davit
%dir /etc/davit/certs.d
%dir /etc/davit/config.d
%config(noreplace) /etc/davit/config.toml
/usr/bin/davit*
/usr/lib/systemd/system/davit.service
/usr/share/bash-completion/completions/davit
/usr/share/fish/vendor_completions.d/davit.fish
/usr/share/selinux/packages/davit.cil
/usr/share/zsh/site-functions/_davit
%doc /usr/share/man/man*/davit*
%doc /usr/share/doc/davit
# Apart from the documents, which a node may be set to leave out.
%dir /usr/share/licenses/davit
%license /usr/share/licenses/davit/*

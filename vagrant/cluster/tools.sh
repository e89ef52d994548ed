# shellcheck shell=bash
# Where Kubernetes and davit come from.

kubernetes=$project/target/kubernetes
# The installed programs go before strays such as the host's kubectl. A kubelet is the exception,
# so that another version can be tried.
own_kubelet=$(type -P kubelet || true)
PATH=$kubernetes/bin:$PATH:/usr/sbin:/sbin
davit_bin=${DAVIT_BIN:-$project/target/bin}

install_kubernetes() {
    local program missing=()
    for program in coredns etcd kube{-apiserver,-controller-manager,-scheduler,-proxy,let,adm,ctl}; do
        type -P "$program" >/dev/null || missing+=("$program")
    done
    ((${#missing[@]})) || return 0
    type -P micromamba >/dev/null ||
        die "missing ${missing[*]}: put Kubernetes 1.34, etcd and CoreDNS on PATH, or install micromamba"
    say "installing Kubernetes in $kubernetes"
    micromamba create --quiet --yes --prefix "$kubernetes" --channel conda-forge \
        kubernetes-{server,node,client}=1.34 etcd coredns
    hash -r
}

kubernetes_version() {
    kubeadm version --output short
}

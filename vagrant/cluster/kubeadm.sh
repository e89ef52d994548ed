# shellcheck shell=bash
# Two nodes, set up as an operator would: `kubeadm init` on one VM and `kubeadm join` on another.
# The control plane and kube-proxy run as pods on davit.

worker=$VM_NAME-worker

on_worker() {
    VM_NAME=$worker "$@"
}

up_kubeadm() {
    local second invitation
    say "starting two VMs"
    start_registries
    port link1 >/dev/null && port link2 >/dev/null
    vm image >/dev/null
    on_worker prepare_node 2 1 &
    second=$!
    prepare_node 1 2
    push_control_plane_images
    wait "$second"

    say "kubeadm init"
    vm ssh /opt/cluster/configure-kubeadm "$(kubernetes_version)" "$(etcd_version)"
    vm ssh /opt/cluster/kubeadm-node 1 kubeadm init --config /etc/kubernetes/kubeadm.yml >"$dir/init.log"
    vm tunnel -L "127.0.0.1:$(port api):127.0.0.1:6443"
    vm ssh cat /etc/kubernetes/admin.conf >"$KUBECONFIG"
    kubectl config set-cluster kubernetes --server "https://127.0.0.1:$(port api)" >/dev/null

    say "kubeadm join"
    invitation=$(vm ssh kubeadm token create --print-join-command)
    on_worker vm ssh "/opt/cluster/kubeadm-node 2 $invitation --cri-socket unix:///run/davit/davit.sock" >"$dir/join.log"
    say "waiting for the nodes"
    await "the second node" kubectl get node "$worker"
    await "the nodes" nodes_are_ready
}

# Node N is 192.168.7.N on the link between the two, and its pods are in 10.244.N.0/24.
prepare_node() {
    local number=$1 peer=$2
    # A second CPU that takes turns with the first on one host thread only adds work.
    export VM_CPUS=${VM_CPUS:-1}
    VM_LINK=$(port "link$number"):$(port "link$peer") vm up
    vm ssh "ip address add 192.168.7.$number/24 dev eth1 && ip link set eth1 up &&
        ip route add 10.244.$peer.0/24 via 192.168.7.$peer"
    install_node "10.244.$number.0/24" kubelet kubeadm
    connect_registries
}

etcd_version() {
    etcd --version | awk 'NR == 1 { print $3 "-0" }'
}

# Under the names that kubeadm asks for. It pulls a pause image too, which davit never runs.
push_control_plane_images() {
    local program images=("$(kubeadm config images list --kubernetes-version "$(kubernetes_version)" | grep -o 'pause:.*')=")
    for program in etcd kube-{apiserver,controller-manager,scheduler,proxy}; do
        tar --create --dereference --owner 0 --group 0 --transform 's|.*/|usr/local/bin/|' \
            --absolute-names --file "$dir/$program.tar" "$(type -P "$program")"
    done
    for program in kube-{apiserver,controller-manager,scheduler}; do
        images+=("$program:$(kubernetes_version)=$dir/$program.tar")
    done
    guest_programs /usr/sbin/{conntrack,ip{,6}tables{,-save,-restore}} '/usr/lib/*/xtables/*' >"$dir/iptables.tar"
    push_images "${images[@]}" "etcd:$(etcd_version)=$dir/etcd.tar" \
        "kube-proxy:$(kubernetes_version)=$dir/iptables.tar,$dir/kube-proxy.tar"
    rm "$dir"/*.tar
}
